/* Finding and opening devices, their memory, and the wording of the runtime's errors. */
#include <stdio.h>
#include <stdlib.h>

#include <initializer_list>

#include "NB_CUDA_BUILD.h"
#include "kernels/cuda/runtime/operations.cuh"

namespace nb
{
namespace
{

constexpr int OLDEST_MAJOR = 8; /* the first architecture with bf16 tensor cores */
constexpr int OLDEST_FP8_ARCHITECTURE = 89;
constexpr int TOOLKIT_MAJOR = CUDART_VERSION / 1000;
constexpr int OLDEST_DRIVER = TOOLKIT_MAJOR == 12 ? 525 : 580;
static_assert(TOOLKIT_MAJOR == 12 || TOOLKIT_MAJOR == 13, "name the driver that this CUDA needs");

const char *remedy(cudaError_t status)
{
    switch (status) {
    case cudaErrorMemoryAllocation:
        return "; stop what else uses the GPU, or lower --micro-batch-tokens and --max-length";
    case cudaErrorDevicesUnavailable:
        return "; stop the process that holds the GPU, or take it out of exclusive mode";
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
        return "; update the NVIDIA driver";
    case cudaErrorSystemDriverMismatch:
        return "; restart the machine to finish the driver's update";
    case cudaErrorSystemNotReady:
        return "; start the nvidia-fabricmanager service";
    case cudaErrorECCUncorrectable:
        return "; the GPU's memory is failing, so hide it with CUDA_VISIBLE_DEVICES";
    default:
        return "";
    }
}

/* The runtime keeps a thread's last error, and the next launch would report it as its own. */
void forget_last_error()
{
    (void)cudaGetLastError();
}

/* As 1000 major + 10 minor of the newest CUDA that it supports, or 0 without a driver. */
int driver_version()
{
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

/* Else the card runs what the driver makes of the PTX. Every major's code starts at its minor 0. */
bool has_machine_code([[maybe_unused]] const cudaDeviceProp &card)
{
#ifdef __CUDA_ARCH_LIST__
    for (int architecture : {__CUDA_ARCH_LIST__}) {
        if (architecture / 100 == card.major)
            return true;
    }
#endif
    return IS_EMULATED;
}

bool has_wgmma(const cudaDeviceProp &card)
{
    return card.major == 9;
}

/* Everything that may change a bit of a result. */
void name_kind(nb_device *device, const cudaDeviceProp &card)
{
    size_t cublas = device->cublas->version();
    const char *arithmetic = device->multiplies_in_fp8 ? " fp8" : device->folds_lora ? "" : "/a";
    const char *attention = has_wgmma(card) && !device->uses_wgmma ? "/m" : "";
    /* The module's identity covers nvcc. For PTX, the driver is a compiler too. */
    char driver[24] = "";
    if (!has_machine_code(card))
        snprintf(driver, sizeof driver, ", driver %d", driver_version());
    int length = snprintf(device->kind, sizeof device->kind,
                          "%s%s%s sm_%d%d, %d SMs, cuBLAS %zu.%zu.%zu%s, module " NB_CUDA_BUILD,
                          IS_EMULATED ? "emulated cuda" : "cuda", arithmetic, attention, card.major,
                          card.minor, card.multiProcessorCount, cublas / 10000, cublas / 100 % 100,
                          cublas % 100, driver);
    NB_ASSERT(length < static_cast<int>(sizeof device->kind));
}

/* Of a variable that names one of two candidates. */
bool read_choice(bool *is_usual, const char *variable, const char *usual, const char *other,
                 nb_error *err)
{
    const char *value = getenv(variable);
    *is_usual = !value || !*value || strcmp(value, usual) == 0;
    return *is_usual || strcmp(value, other) == 0 ||
           nb_fail(err, "%s is \"%s\"; set it to %s or %s", variable, value, usual, other);
}

bool inspect(nb_device *device, nb_error *err)
{
    cudaDeviceProp card;
    if (!succeeded(device, cudaGetDeviceProperties(&card, device->index), "reading its properties",
                   err))
        return false;
    if (card.major < OLDEST_MAJOR)
        return nb_fail(err,
                       "GPU %d, %s, is sm_%d%d and has no bf16 tensor cores; use a card of sm_80 "
                       "or later (A100, RTX 30 series), or --device cpu",
                       device->index, card.name, card.major, card.minor);
    if (device->multiplies_in_fp8 && card.major * 10 + card.minor < OLDEST_FP8_ARCHITECTURE)
        return nb_fail(err,
                       "GPU %d, %s, is sm_%d%d and has no FP8 tensor cores; use a card of sm_89 or "
                       "later (RTX 40 series, L4, H100), or --precision bf16",
                       device->index, card.name, card.major, card.minor);
    device->cublas = load_cublas(err);
    if (!device->cublas)
        return false;
    device->shared_limit_bytes = card.sharedMemPerBlockOptin;
    device->uses_wgmma = device->uses_wgmma && has_wgmma(card);
    memcpy(device->card_id, card.uuid.bytes, sizeof device->card_id);
    name_kind(device, card);
    return true;
}

nb_device *open(int index, bool multiplies_in_fp8, nb_error *err)
{
    nb_device device = {};
    device.index = index;
    device.multiplies_in_fp8 = multiplies_in_fp8;
    /* Not selected yet: that makes a context, which costs a second and half a gigabyte. */
    bool ok = read_choice(&device.folds_lora, "NB_CUDA_LORA", "folded", "apart", err) &&
              read_choice(&device.uses_wgmma, "NB_CUDA_ATTENTION", "wgmma", "mma", err) &&
              read_choice(&device.decodes_ahead, "NB_CUDA_DECODE", "ahead", "in-turn", err) &&
              inspect(&device, err);
    return ok ? new nb_device(device) : nullptr;
}

/* After a boot, a host with NVSwitches is not ready until its fabric manager is. */
bool mark_if_transient(cudaError_t status, nb_error *err)
{
    err->is_transient = status == cudaErrorSystemNotReady;
    return false;
}

} // namespace

bool succeeded(const nb_device *device, cudaError_t status, const char *action, nb_error *err)
{
    if (status == cudaSuccess)
        return true;
    forget_last_error();
    nb_error_set(err, "GPU %d failed in %s: %s (%s)%s", device->index, action,
                 cudaGetErrorString(status), cudaGetErrorName(status), remedy(status));
    return mark_if_transient(status, err);
}

bool make_current(const nb_device *device, nb_error *err)
{
    return succeeded(device, cudaSetDevice(device->index), "selecting the device", err);
}

bool count_devices(int *count, nb_error *err)
{
    cudaError_t status = cudaGetDeviceCount(count);
    if (status == cudaSuccess)
        return true;
    *count = 0;
    forget_last_error();
    if (status == cudaErrorNoDevice)
        return true;

    /* The runtime gives one error for a driver that is absent and for one that is too old. */
    int driver = driver_version();
    if (driver == 0 || status == cudaErrorStubLibrary)
        return nb_fail(err,
                       "no NVIDIA driver was found; install version %d or later, and start a "
                       "container with access to the GPUs",
                       OLDEST_DRIVER);
    if (status == cudaErrorInsufficientDriver)
        return nb_fail(err,
                       "the NVIDIA driver supports CUDA %d.%d, but this module needs CUDA %d; "
                       "install driver version %d or later",
                       driver / 1000, driver % 1000 / 10, TOOLKIT_MAJOR, OLDEST_DRIVER);
    nb_error_set(err, "CUDA cannot start: %s (%s)%s", cudaGetErrorString(status),
                 cudaGetErrorName(status), remedy(status));
    return mark_if_transient(status, err);
}

nb_device *device_open(int index, int /* thread_count */, nb_error *err)
{
    return open(index, false, err);
}

nb_device *fp8_device_open(int index, int /* thread_count */, nb_error *err)
{
    return open(index, true, err);
}

void device_close(nb_device *device)
{
    delete device;
}

const char *device_kind(const nb_device *device)
{
    return device->kind;
}

const uint8_t *card_id(const nb_device *device)
{
    return device->card_id;
}

bool free_bytes(nb_device *device, size_t *size_bytes, nb_error *err)
{
    size_t total = 0;
    return make_current(device, err) &&
           succeeded(device, cudaMemGetInfo(size_bytes, &total), "reading its memory", err);
}

void *allocate(nb_device *device, size_t size_bytes, nb_error *err)
{
    char action[64];
    snprintf(action, sizeof action, "allocating %zu MiB", NB_CEIL_DIV(size_bytes, 1U << 20));
    void *memory = nullptr;
    bool ok = make_current(device, err) &&
              succeeded(device, cudaMalloc(&memory, NB_MAX(size_bytes, 1)), action, err);
    return ok ? memory : nullptr;
}

void release(nb_device *device, void *memory)
{
    nb_error ignored;
    if (memory && !device->is_stuck && make_current(device, &ignored))
        succeeded(device, cudaFree(memory), "freeing memory", &ignored);
}

const void *place(nb_device *device, const void *host, size_t size_bytes, nb_error *err)
{
    const char *action = "copying weights";
    void *placed = allocate(device, size_bytes, err);
    /* From pageable memory, cudaMemcpy may return before the bytes have arrived. */
    if (placed &&
        succeeded(device, cudaMemcpy(placed, host, size_bytes, cudaMemcpyHostToDevice), action,
                  err) &&
        succeeded(device, cudaDeviceSynchronize(), action, err))
        return placed;
    release(device, placed);
    return nullptr;
}

void unplace(nb_device *device, const void *placed)
{
    release(device, const_cast<void *>(placed));
}

/* A copy, since not every driver and file system can lock a mapped file's pages. With unified
 * addressing, which every card that we take has, it serves all devices. */
const void *pin(nb_device *device, const void *host, size_t size_bytes, nb_error *err)
{
    void *pinned = nullptr;
    if (!make_current(device, err))
        return nullptr;
    cudaError_t status = cudaMallocHost(&pinned, NB_MAX(size_bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
        forget_last_error();
        nb_error_set(err,
                     "the host cannot pin another %zu MiB; free some of its memory, or use "
                     "more GPUs and --placement sharded",
                     NB_CEIL_DIV(size_bytes, 1U << 20));
        return nullptr;
    }
    return succeeded(device, status, "pinning host memory", err) ? memcpy(pinned, host, size_bytes)
                                                                 : nullptr;
}

void unpin(nb_device *device, const void *pinned)
{
    nb_error ignored;
    if (!device->is_stuck && make_current(device, &ignored))
        succeeded(device, cudaFreeHost(const_cast<void *>(pinned)), "freeing memory", &ignored);
}

/* Without access, the driver passes a peer's bytes through the host. NCCL's variable is how people
 * already say that direct copies are broken on a machine. */
void connect(nb_device *device, const nb_device *peer)
{
    const char *disabled = getenv("NCCL_P2P_DISABLE");
    nb_error ignored;
    int can_access = 0;
    if ((disabled && strcmp(disabled, "1") == 0) || !make_current(device, &ignored))
        return;
    if (cudaDeviceCanAccessPeer(&can_access, device->index, peer->index) == cudaSuccess &&
        can_access)
        (void)cudaDeviceEnablePeerAccess(peer->index, 0); /* NCCL may have done so already */
    forget_last_error();
}

} // namespace nb
