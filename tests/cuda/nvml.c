/* NVIDIA's management library, for a machine without one. FAKE_GPUS lists compute capabilities, such as "80 75m";
   an "m" gives a card two MIG instances, and an "x" stands for a lost one. FAKE_STATUS is what starting the library returns. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *card(long index) {
    const char *at = getenv("FAKE_GPUS");
    for (; at && index; index--) at = strchr(at, ' ') ? strchr(at, ' ') + 1 : NULL;
    return at && *at ? at : NULL;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("FAKE_STATUS") ? atoi(getenv("FAKE_STATUS")) : 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int status) { return "failure"; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12080; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; card(*count);) ++*count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return card(index)[0] == 'x' ? 15 : 0; /* lost */
}
int nvmlDeviceGetName(long handle, char *name, unsigned size) { snprintf(name, size, "Card %ld", handle - 1); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return 0; }

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, handle < 100 ? "GPU-a%ldff" : "MIG-%ldff", handle < 100 ? handle - 1 : handle);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = atoi(card(handle - 1)) / 10;
    *minor = atoi(card(handle - 1)) % 10;
    return 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return card(handle - 1)[2] == 'm' ? 0 : 3; /* not supported */
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance) {
    *instance = 100 * handle + index;
    return index < 2 ? 0 : 6; /* not found */
}
