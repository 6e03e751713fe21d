/* A stand-in for libnvidia-ml, and for the four libcuda calls that list devices.
 *
 * Every process shares one ledger file in $FAKEGPU_DIR, read and written under a lock.
 * A switch is on while a file of its name exists there.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { MAX_CARDS = 8, MAX_CLIENTS = 256, SLICES = 2, FOREIGN_PID_OFFSET = 5000000 };
enum {
    OK = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
    NOT_LOADED = 9, NO_FUNCTION = 13, LOST = 15, MISMATCH = 18
};
#define RESERVED (256ull << 20)

typedef uint64_t bytes;
/* 0x10 + card for a whole card, 0x20 + card and 0x30 + card for its two MIG instances. */
typedef intptr_t device;
typedef struct { int pid; device on; bytes held; double died_at; } client;
typedef struct {
    int cards, failures;
    double release_lag;
    bytes context, size[MAX_CARDS], peak[MAX_CARDS];
    client clients[MAX_CLIENTS];
} ledger;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { bytes total, free, used; } memory_v1;
typedef struct { unsigned version; bytes total, reserved, free, used; } memory_v2;

#define EACH_CLIENT(c, l) for (client *c = (l)->clients; c < (l)->clients + MAX_CLIENTS; c++)

static int card_of(device d) { return d & 0xf; }
static int slice_of(device d) { return (d >> 4) - 2; }
static device whole(int card) { return 0x10 + card; }
static device slice(int card, int index) { return 0x20 + 0x10 * index + card; }
static const char *home(void) { return getenv("FAKEGPU_DIR") ?: "/nonexistent"; }

static int on(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", home(), name);
    return access(path, F_OK) == 0;
}

static int lost(device d) {
    char name[16];
    snprintf(name, sizeof name, "lost_%d", card_of(d));
    return on(name);
}

static int alive(int pid) {
    char text[512] = "";
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    if (length <= 0) return 0;
    text[length] = 0;
    return !strchr("ZX", strrchr(text, ')')[2]);
}

/* Lock and load the ledger, releasing what the dead have held for long enough. */
static int begin(const char *dir, ledger *l) {
    char path[4096];
    struct timespec clock;
    snprintf(path, sizeof path, "%s/ledger", dir);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    flock(fd, LOCK_EX);
    if (pread(fd, l, sizeof *l, 0) != sizeof *l) memset(l, 0, sizeof *l);
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = clock.tv_sec + clock.tv_nsec / 1e9;
    EACH_CLIENT(c, l) {
        if (c->pid && !c->died_at && !alive(c->pid)) c->died_at = now;
        if (c->died_at && now - c->died_at >= l->release_lag) *c = (client){0};
    }
    return fd;
}

static void commit(int fd, const ledger *l) {
    if (fd < 0) return;
    if (pwrite(fd, l, sizeof *l, 0) != sizeof *l) perror("fakegpu ledger");
    flock(fd, LOCK_UN);
    close(fd);
}

static ledger snapshot(const char *dir) {
    ledger l;
    commit(begin(dir, &l), &l);
    return l;
}

static bytes capacity(const ledger *l, device d) {
    return l->size[card_of(d)] / (slice_of(d) < 0 ? 1 : SLICES);
}

static bytes used(ledger *l, device d) {
    bytes sum = 0;
    EACH_CLIENT(c, l) if (c->on == d || (c->pid && d == whole(card_of(c->on)))) sum += c->held;
    return sum;
}

static void uuid_of(device d, char *out, size_t length) {
    snprintf(out, length, "%s-fa4e00%02x-0000-0000-0000-000000000000",
             slice_of(d) < 0 ? "GPU" : "MIG", (unsigned)d & 0xff);
}

static int card_at_cuda_index(int index, int cards) {
    int by_bus = !strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");
    return on("fastest_last") && !by_bus ? cards - 1 - index : index;
}

/* For the Python side. */

void fake_create(const char *dir, int cards, const bytes *sizes, bytes context, double lag) {
    ledger l;
    int fd = begin(dir, &l);
    l = (ledger){.cards = cards, .context = context, .release_lag = lag};
    memcpy(l.size, sizes, cards * sizeof *sizes);
    commit(fd, &l);
}

bytes fake_used(const char *dir, int card) {
    ledger l = snapshot(dir);
    return used(&l, whole(card));
}

bytes fake_peak(const char *dir, int card) { return snapshot(dir).peak[card]; }
int fake_failures(const char *dir) { return snapshot(dir).failures; }

/* The device that one entry of CUDA_VISIBLE_DEVICES selects, or 0. */
int fake_select(const char *entry) {
    int cards = snapshot(home()).cards;
    device found = 0;
    char uuid[48], *end;
    long index = strtol(entry, &end, 10);
    if (end != entry && index >= 0 && index < cards) found = whole(card_at_cuda_index(index, cards));
    for (int card = 0; card < cards && end == entry && *entry; card++)
        for (device d = whole(card); d <= slice(card, SLICES - 1); d += 0x10) {
            uuid_of(d, uuid, sizeof uuid);
            if (strncmp(uuid, entry, strlen(entry))) continue;
            if (found) return 0;
            found = d;
        }
    if (!found || lost(found)) return 0;
    return on("mig") && slice_of(found) < 0 ? slice(card_of(found), 0) : found;
}

/* Take `change` more bytes, or give some back. Returns 0, 1 if there is no room for them, or 2 if
 * there is none for a context. `report` gets the capacity, the free bytes and the caller's. */
int fake_allocate(int d, int64_t change, bytes report[3]) {
    ledger l;
    int fd = begin(home(), &l), card = card_of(d), result = 0;
    client *mine = NULL, *vacant = NULL;
    EACH_CLIENT(c, &l) {
        if (c->pid == getpid() && c->on == d && !c->died_at) mine = c;
        if (!c->pid && !vacant) vacant = c;
    }
    if (!mine && vacant && used(&l, d) + l.context <= capacity(&l, d))
        *(mine = vacant) = (client){.pid = getpid(), .on = d, .held = l.context};
    if (!mine) result = 2;
    else if (change > 0 && used(&l, d) + change > capacity(&l, d)) result = 1;
    else mine->held += change;
    l.failures += result != 0;
    if (used(&l, whole(card)) > l.peak[card]) l.peak[card] = used(&l, whole(card));
    report[0] = capacity(&l, d);
    report[1] = capacity(&l, d) - used(&l, d);
    report[2] = mine ? mine->held : 0;
    commit(fd, &l);
    return result;
}

/* NVML. */

int nvmlInitWithFlags(unsigned flags) {
    return !on("ledger") ? NOT_LOADED : on("driver_mismatch") ? MISMATCH : OK;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Stand-in driver error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned length) {
    snprintf(out, length, "580.0");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = snapshot(home()).cards;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    if (index >= (unsigned)snapshot(home()).cards) return INVALID;
    *out = whole(index);
    return lost(*out) ? LOST : OK;
}

int nvmlDeviceGetUUID(device d, char *out, unsigned length) {
    uuid_of(d, out, length);
    return OK;
}

int nvmlDeviceGetName(device d, char *out, unsigned length) {
    snprintf(out, length, "NVIDIA F%d0%s", on("fastest_last") ? card_of(d) + 1 : 1,
             slice_of(d) < 0 ? "" : " MIG");
    return OK;
}

int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return on("mig") ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *count) {
    *count = 7;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned index, device *out) {
    *out = slice(card_of(d), index);
    return index < SLICES ? OK : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(device d, unsigned *id) {
    *id = slice_of(d) + 1;
    return OK;
}

int nvmlDeviceGetComputeInstanceId(device d, unsigned *id) {
    *id = 0;
    return OK;
}

static int refusal(device d) {
    return lost(d) ? LOST : on("mig") && slice_of(d) < 0 ? NO_PERMISSION : OK;
}

int nvmlDeviceGetMemoryInfo(device d, memory_v1 *out) {
    while (on("hung")) usleep(10000);
    ledger l = snapshot(home());
    bytes taken = used(&l, d);
    *out = (memory_v1){capacity(&l, d) + RESERVED, capacity(&l, d) - taken, taken + RESERVED};
    return refusal(d) ?: on("unified") ? UNSUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo_v2(device d, memory_v2 *out) {
    memory_v1 old;
    int result = nvmlDeviceGetMemoryInfo(d, &old);
    *out = (memory_v2){out->version, old.total, RESERVED, old.free, old.used - RESERVED};
    return on("old_driver") ? NO_FUNCTION : result;
}

static int list(device d, int listed_here, unsigned *count, process_info *out) {
    unsigned room = *count;
    if (refusal(d)) return refusal(d);
    if (on("old_driver")) return NO_FUNCTION;
    *count = 0;
    if (!listed_here || on("no_process_list")) return OK;
    ledger l = snapshot(home());
    int offset = on("foreign_pids") ? FOREIGN_PID_OFFSET : 0, sized = !on("no_sizes");
    EACH_CLIENT(c, &l) {
        if (c->on != d) continue;
        if (*count < room) out[*count] = (process_info){c->pid + offset, sized ? c->held : ~0ull};
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, process_info *out) {
    return list(d, !on("mps"), count, out);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(device d, unsigned *count, process_info *out) {
    return list(d, on("mps"), count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(device d, unsigned *count, process_info *out) {
    return list(d, 0, count, out);
}

/* CUDA. */

int cuInit(unsigned flags) { return nvmlInitWithFlags(flags) ?: on("cuda_broken"); }
int cuDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

int cuDeviceGet(int *out, int index) {
    *out = whole(card_at_cuda_index(index, snapshot(home()).cards));
    return OK;
}

int cuDeviceGetUuid(unsigned char out[16], int d) {
    memcpy(out, (unsigned char[16]){0xfa, 0x4e, 0, d}, 16);
    return OK;
}
