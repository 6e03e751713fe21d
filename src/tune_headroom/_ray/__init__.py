"""The only place for Ray's private names. `support` checks that this Ray has them."""
