/* A stand-in for the CUDA 13 runtime, preloaded in front of a CUDA build of PyTorch.
 *
 * Kernels do nothing, and whatever is read from a card is zero. The allocator, its cache, its
 * errors, autograd and the optimizers are PyTorch's own. cuDNN and NCCL are not covered.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

enum { VERSION = 13000, PAGE = 4096, GRANULARITY = 2 << 20 };

typedef struct { int ordinal; size_t size; } allocation;

static __thread int current, last_error;

static int noted(int error) { return error ? last_error = error : 0; }

static int take(int ordinal, int64_t change, bytes report[3]) {
    if (!fake_device(ordinal)) return cuInit(0) ?: NO_SUCH_DEVICE;
    return fake_take(ordinal, change, report) ? NO_MEMORY : 0;
}

/* Errors. */

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case NO_MEMORY: return "out of memory";
    case NOT_STARTED: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case NO_SUCH_DEVICE: return "invalid device ordinal";
    default: return "unknown error";
    }
}

const char *cudaGetErrorName(int error) {
    return error == NO_MEMORY ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}

int cuGetErrorString(int error, const char **out) { return *out = cudaGetErrorString(error), 0; }

/* Devices. */

int cudaDriverGetVersion(int *out) { return *out = VERSION, 0; }
int cudaRuntimeGetVersion(int *out) { return *out = VERSION, 0; }
int cudaGetDeviceCount(int *out) { return *out = 0, noted(cuInit(0) ?: cuDeviceGetCount(out)); }
int cudaGetDevice(int *out) { return *out = current, noted(cuInit(0)); }
int cuCtxGetCurrent(void **out) { return *out = &current, 0; }

int cudaSetDevice(int ordinal) {
    int error = take(ordinal, 0, (bytes[3]){0});
    if (!error) current = ordinal;
    return noted(error);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int ordinal) {
    device d = fake_device(ordinal);
    if (!d) return noted(NO_SUCH_DEVICE);
    ledger l = snapshot(home());
    *out = (struct cudaDeviceProp){
        .name = "NVIDIA F10", .major = 8, .minor = 6, .pciBusID = card_of(d),
        .totalGlobalMem = capacity(&l, d), .l2CacheSize = 3 << 20, .unifiedAddressing = 1,
        .multiProcessorCount = 28, .warpSize = 32, .maxBlocksPerMultiProcessor = 16,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1536,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 99 << 10, .sharedMemPerMultiprocessor = 100 << 10,
    };
    return cuDeviceGetUuid((unsigned char *)out->uuid.bytes, ordinal);
}

/* Kernels' launchers divide by these, so they must be more than zero. */

int cudaDeviceGetAttribute(int *out) { return *out = 1024, noted(cuInit(0)); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return *out = 1, 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 86, .binaryVersion = 86};
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *algorithms,
                                   int *found) {
    return *found = 1, 0;
}

/* Memory. A card's is a range of addresses without pages, after one page that describes it. */

static void *addresses(size_t size) {
    return mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int allocate(int ordinal, void **out, size_t size) {
    int error = size > INT64_MAX ? NO_MEMORY : take(ordinal, size, (bytes[3]){0});
    if (error) return error;
    allocation *header = addresses(PAGE + size);
    mprotect(header, PAGE, PROT_READ | PROT_WRITE);
    *header = (allocation){ordinal, size};
    *out = (char *)header + PAGE;
    return 0;
}

static int release(void *memory) {
    allocation *header = (allocation *)((char *)memory - PAGE);
    int error = take(header->ordinal, -header->size, (bytes[3]){0});
    munmap(header, PAGE + header->size);
    return error;
}

int cudaMalloc(void **out, size_t size) { return noted(allocate(current, out, size)); }
int cudaFree(void *memory) { return memory ? noted(release(memory)) : cudaSetDevice(current); }
int cudaMallocAsync(void **out, size_t size) { return cudaMalloc(out, size); }
int cudaFreeAsync(void *memory) { return cudaFree(memory); }
int cudaMemPoolGetAttribute(void *pool, int name, uint64_t *out) { return *out = 0, 0; }

int cudaMemGetInfo(size_t *unused, size_t *total) {
    bytes report[3] = {0};
    int error = take(current, 0, report);
    *total = report[0], *unused = report[1];
    return noted(error);
}

/* For expandable segments. */
int cuMemCreate(void **out, size_t size) { return allocate(current, out, size); }
int cuMemRelease(void *memory) { return release(memory); }
int cuMemAddressReserve(void **out, size_t size) { return *out = addresses(size), 0; }
int cuMemAddressFree(void *range, size_t size) { return munmap(range, size); }
int cuMemGetAllocationGranularity(size_t *out) { return *out = GRANULARITY, 0; }
int cuDeviceGetAttribute(int *out) { return *out = 0, 0; }

int cudaHostAlloc(void **out, size_t size) { return posix_memalign(out, PAGE, size) ? NO_MEMORY : 0; }
int cudaFreeHost(void *memory) { return free(memory), 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *out) {
    return *out = (struct cudaPointerAttributes){.device = current}, 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpy(to, from, size, kind);
}

/* Streams and graphs. Handles are only ever compared. */

static void *captured_stream;
static uintptr_t handles = PAGE, capture;

static int new_handle(void **out) { return *out = (void *)__sync_add_and_fetch(&handles, 8), 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, 0; }
int cudaStreamCreateWithPriority(void **out) { return new_handle(out); }
int cudaEventElapsedTime(float *out) { return *out = 1, 0; }
int cudaStreamBeginCapture(void *stream) { return captured_stream = stream, capture++, 0; }
int cudaStreamEndCapture(void *stream, void **out) { return captured_stream = NULL, new_handle(out); }
int cudaGraphInstantiateWithFlags(void **out) { return new_handle(out); }
int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { return *count = 1, 0; }
int cudaStreamIsCapturing(void *stream, int *out) { return *out = stream && stream == captured_stream, 0; }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    if (id) *id = capture;
    return cudaStreamIsCapturing(stream, status);
}

/* PyTorch finds the driver's functions through the runtime. */

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                     unsigned long long flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name) ?: succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cuInit(0), 0;
}
