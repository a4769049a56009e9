/* How the emulator stops when a rule of CUDA, cuBLAS or NCCL is broken. */
#pragma once

namespace emulator
{

/* Prints the current activity, the message and the lines of .cu files that led here, and aborts. */
[[noreturn]] void breach(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Set once a report has begun, whose own loads and stores are not a kernel's. */
inline bool is_reporting;

/* While it lives, says what this host thread is doing: a library call, or running a kernel. */
class activity
{
  public:
    explicit activity(const char *call, const void *kernel = nullptr);
    ~activity();
    activity(const activity &) = delete;
    activity &operator=(const activity &) = delete;

    const char *const call;
    const void *const kernel;

  private:
    const activity *outer;
};

/* Such as "nb::rms_norm<float>", valid for ever. The first call reads the symbol tables: slow. */
const char *kernel_name(const void *kernel);

} // namespace emulator
