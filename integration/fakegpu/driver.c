/* A stand-in for libcuda: starting, listing devices and making contexts. */
#include "driver.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int started_by, uvm_file, visible_count, has_context[MAX_CARDS];
static device visible[MAX_CARDS];

static int card_at_cuda_index(int index, int cards) {
    int by_bus = !strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID");
    return on("fastest_last") && !by_bus ? cards - 1 - index : index;
}

/* The device that one entry of CUDA_VISIBLE_DEVICES selects, or 0. */
static device selected_by(const char *entry) {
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

/* A real CUDA process shows in /proc by the device files that it keeps open and mapped. */
static int open_device_file(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", home(), name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void map(int file) { mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0); }

/* CUDA reads the variable once, up to its first entry that names no device. */
static void start(void) {
    char *text = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7"), *rest = text;
    while (rest && visible_count < MAX_CARDS) {
        if (!(visible[visible_count] = selected_by(strsep(&rest, ",")))) break;
        visible_count++;
    }
    free(text);
    map(open_device_file("nvidiactl"));
    uvm_file = open_device_file("nvidia-uvm");
    started_by = getpid();
}

/* As with a real driver, the fork of a process that has started CUDA cannot use it. */
int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!started_by && (!on("ledger") || on("cuda_broken"))) return NOT_STARTED;
    pthread_once(&once, start);
    return started_by != getpid() ? NOT_STARTED : visible_count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return started_by ? 0 : NOT_STARTED;
}

int cuDeviceGet(int *out, int ordinal) {
    *out = ordinal;
    return fake_device(ordinal) ? 0 : NO_SUCH_DEVICE;
}

int cuDeviceGetUuid(unsigned char out[16], int ordinal) {
    memcpy(out, (unsigned char[16]){0xfa, 0x4e, 0, whole(card_of(fake_device(ordinal)))}, 16);
    return 0;
}

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    *flags = 0;
    *active = ordinal >= 0 && ordinal < visible_count && has_context[ordinal];
    return started_by ? 0 : NOT_STARTED;
}

int fake_device(int ordinal) {
    return !cuInit(0) && ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : 0;
}

int fake_take(int ordinal, int64_t change, bytes report[3]) {
    int result = fake_allocate(visible[ordinal], change, report);
    if (result != 2 && !has_context[ordinal]) has_context[ordinal] = 1, map(uvm_file);
    return result;
}
