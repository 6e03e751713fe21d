# Without a limit, trials may use whatever is free. This one makes memory scarce on any laptop.
host:
  limit: 1.5GiB
