/* The state of the stand-in cards.
 *
 * Every process shares one ledger file in $FAKEGPU_DIR, read and written under a lock.
 * A switch is on while a file of its name exists there.
 */
#include <stddef.h>
#include <stdint.h>

enum { MAX_CARDS = 8, MAX_CLIENTS = 256, SLICES = 2 };

typedef uint64_t bytes;
/* 0x10 + card for a whole card, 0x20 + card and 0x30 + card for its two MIG instances. */
typedef intptr_t device;
/* `work` is what is left of its kernels, in seconds on a card that has `share` to give them. */
typedef struct { int pid; device on; bytes held; double died_at, work, share; } client;
typedef struct {
    int cards, failures;
    double release_lag, written_at, utilisation[MAX_CARDS];
    bytes context, size[MAX_CARDS], peak[MAX_CARDS];
    client clients[MAX_CLIENTS];
} ledger;

#define EACH_CLIENT(c, l) for (client *c = (l)->clients; c < (l)->clients + MAX_CLIENTS; c++)

static inline int card_of(device d) { return d & 0xf; }
static inline int slice_of(device d) { return (d >> 4) - 2; }
static inline device whole(int card) { return 0x10 + card; }
static inline device slice(int card, int index) { return 0x20 + 0x10 * index + card; }

/* The library is preloaded, so names as plain as these must stay inside it. */
#pragma GCC visibility push(hidden)
const char *home(void);
int on(const char *name);
int lost(device d);
ledger snapshot(const char *dir);
bytes capacity(const ledger *l, device d);
bytes used(ledger *l, device d);
void uuid_of(device d, char *out, size_t length);
#pragma GCC visibility pop

/* Take `change` more bytes, or give some back. Returns 0, 1 if there is no room for them, or 2 if
 * there is none for a context. `report` gets the capacity, the free bytes and the caller's. */
int fake_allocate(int d, int64_t change, bytes report[3]);
