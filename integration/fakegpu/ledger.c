#include "ledger.h"

#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

/* NVML averages over a period of 1/6 s to 1 s, by model. */
#define UTILISATION_SECONDS 0.25
/* How late a process may notice that its neighbours have left the card to it. */
#define LATE_SECONDS 0.02

const char *home(void) { return getenv("FAKEGPU_DIR") ?: "/nonexistent"; }

int on(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", home(), name);
    return access(path, F_OK) == 0;
}

int lost(device d) {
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

/* The shares of all that are at work on a card. Above 1, kernels take that many times longer. */
static double demand(ledger *l, int card) {
    double sum = 0;
    EACH_CLIENT(c, l) if (c->work > 0 && card_of(c->on) == card) sum += c->share;
    return sum;
}

/* Kernels run on by themselves, also while their process is suspended. */
static void run_kernels(ledger *l, int card, double seconds) {
    while (seconds > 0) {
        double load = demand(l, card), slowdown = fmax(load, 1), span = seconds;
        EACH_CLIENT(c, l)
            if (c->work > 0 && card_of(c->on) == card) span = fmin(span, c->work * slowdown);
        EACH_CLIENT(c, l)
            if (c->work > 0 && card_of(c->on) == card)
                c->work = c->work * slowdown > span ? c->work - span / slowdown : 0;
        double busy = fmin(load, 1), kept = exp(-span / UTILISATION_SECONDS);
        l->utilisation[card] = busy + (l->utilisation[card] - busy) * kept;
        seconds -= span;
    }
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
    for (int card = 0; card < l->cards; card++) run_kernels(l, card, now - l->written_at);
    l->written_at = now;
    EACH_CLIENT(c, l) {
        if (c->pid && !c->died_at && !alive(c->pid)) c->died_at = now, c->work = 0;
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

ledger snapshot(const char *dir) {
    ledger l;
    commit(begin(dir, &l), &l);
    return l;
}

bytes capacity(const ledger *l, device d) {
    return l->size[card_of(d)] / (slice_of(d) < 0 ? 1 : SLICES);
}

bytes used(ledger *l, device d) {
    bytes sum = 0;
    EACH_CLIENT(c, l) if (c->on == d || (c->pid && d == whole(card_of(c->on)))) sum += c->held;
    return sum;
}

void uuid_of(device d, char *out, size_t length) {
    snprintf(out, length, "%s-fa4e00%02x-0000-0000-0000-000000000000",
             slice_of(d) < 0 ? "GPU" : "MIG", (unsigned)d & 0xff);
}

static client *own_entry(ledger *l, device d) {
    int pid = getpid();
    EACH_CLIENT(c, l) if (c->pid == pid && c->on == d && !c->died_at) return c;
    return NULL;
}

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

int fake_allocate(int d, int64_t change, bytes report[3]) {
    ledger l;
    int fd = begin(home(), &l), card = card_of(d), result = 0;
    client *mine = own_entry(&l, d), *vacant = NULL;
    EACH_CLIENT(c, &l) if (!c->pid && !vacant) vacant = c;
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

/* Launch kernels where the caller has a context, and wait for them. */
void fake_work(int d, double seconds, double share) {
    for (;; seconds = 0) {
        ledger l;
        int fd = begin(home(), &l);
        client *mine = own_entry(&l, d);
        if (mine) mine->work += seconds, mine->share = share;
        double left = mine ? mine->work : 0, slowdown = fmax(demand(&l, card_of(d)), 1);
        commit(fd, &l);
        if (left <= 0) return;
        usleep(1e6 * fmin(left * slowdown, left + LATE_SECONDS));
    }
}
