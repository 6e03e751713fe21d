/* One process's view of the stand-in cards. Devices are numbered as in CUDA_VISIBLE_DEVICES. */
#include "ledger.h"

enum { NO_MEMORY = 2, NOT_STARTED = 3, NO_DEVICE = 100, NO_SUCH_DEVICE = 101 };

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDeviceGetUuid(unsigned char out[16], int ordinal);
/* The ledger's name for a device, or 0. Starts CUDA. */
int fake_device(int ordinal);
/* As `fake_allocate`, on a device that exists. */
int fake_take(int ordinal, int64_t change, bytes report[3]);
