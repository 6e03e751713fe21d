/* A stand-in for libnvidia-ml. */
#include <stdio.h>
#include <unistd.h>

#include "ledger.h"

enum { FOREIGN_PID_OFFSET = 5000000 };
enum {
    OK = 0, INVALID = 2, UNSUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
    NOT_LOADED = 9, NO_FUNCTION = 13, LOST = 15, MISMATCH = 18
};
#define RESERVED (256ull << 20)

typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; bytes used; } process_info_v1;
typedef struct { bytes total, free, used; } memory_v1;
typedef struct { unsigned version; bytes total, reserved, free, used; } memory_v2;

int nvmlInitWithFlags(unsigned flags) {
    return !on("ledger") ? NOT_LOADED : on("driver_mismatch") ? MISMATCH : OK;
}

int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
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

int nvmlDeviceGetUtilizationRates(device d, unsigned rates[2]) {
    rates[0] = rates[1] = 100 * snapshot(home()).utilisation[card_of(d)] + 0.5;
    return refusal(d) ?: on("mig") ? UNSUPPORTED : OK;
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

/* PyTorch needs these to word an out-of-memory error. */

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, device *out) {
    unsigned card;
    return sscanf(id, "%*x:%x", &card) == 1 ? nvmlDeviceGetHandleByIndex_v2(card, out) : INVALID;
}

int nvmlDeviceGetComputeRunningProcesses(device d, unsigned *count, process_info_v1 *out) {
    process_info all[MAX_CLIENTS];
    int result = nvmlDeviceGetComputeRunningProcesses_v3(d, count, all);
    for (unsigned i = 0; result == OK && i < *count; i++)
        out[i] = (process_info_v1){all[i].pid, all[i].used};
    return result;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return UNSUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return UNSUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return UNSUPPORTED; }
