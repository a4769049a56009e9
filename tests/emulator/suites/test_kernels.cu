/* Faults inside kernels, each beside its correct twin. */
#include <numeric>

#include "emulator/gpu/fiber.h"
#include "emulator/suites/rig.h"

namespace
{

/* Thread i gives i to thread i ^ distance. */
__global__ void exchange(int *out, unsigned distance, bool block_barrier, bool warp_barrier)
{
    int *slots = static_cast<int *>(shared_memory());
    slots[threadIdx.x] = int(threadIdx.x);
    if (block_barrier)
        __syncthreads();
    if (warp_barrier)
        __syncwarp();
    out[threadIdx.x] = slots[threadIdx.x ^ distance];
}

void run_exchange(unsigned distance, bool block_barrier, bool warp_barrier)
{
    int *out = allocate<int>(64);
    run(exchange, 1, 64, 256, out, distance, block_barrier, warp_barrier);
    std::vector<int> got = download(out, 64);
    for (unsigned i = 0; i < 64; i++)
        ck_assert_int_eq(got[i], i ^ distance);
}

__global__ void copy_one(int *to, const int *from, int64_t index)
{
    *to = from[index];
}

__global__ void read_shared(int *out, int index)
{
    *out = static_cast<int *>(shared_memory())[index];
}

/* Two groups of one copy each. It reads the second. */
template <int Pending> __global__ void prefetch(uint32_t *out, const uint4 *from)
{
    uint4 *rows = static_cast<uint4 *>(shared_memory());
    for (unsigned row : {threadIdx.x, threadIdx.x + 32}) {
        cp_async(rows + row, from + row, true);
        cp_async_commit();
    }
    cp_async_wait<Pending>();
    __syncwarp();
    uint32_t r[4];
    ldmatrix(r, rows + 32 + threadIdx.x);
    out[threadIdx.x] = r[0];
}

__global__ void copy_async(uint4 *out, const char *from, int to_offset, bool inside)
{
    char *to = static_cast<char *>(shared_memory()) + to_offset;
    cp_async(to, from, inside);
    cp_async_commit();
    cp_async_wait<0>();
    *out = *reinterpret_cast<uint4 *>(to);
}

__global__ void shuffle_in_branch(int *out, unsigned mask)
{
    if (threadIdx.x < 16)
        out[threadIdx.x] = __shfl_xor_sync(mask, int(threadIdx.x), 1);
    __syncthreads();
}

__global__ void shuffle_after_exits(int *out, int distance)
{
    if (threadIdx.x < 16)
        out[threadIdx.x] = __shfl_xor_sync(~0U, int(threadIdx.x), distance);
}

__global__ void multiply_zeros()
{
    float c[4] = {};
    uint32_t zeros[4] = {};
    mma(c, zeros, zeros);
}

__global__ void round_to_integer(long long *out, float value)
{
    *out = __float2ll_rn(value);
}

/* A race, which shows the order: log[0] counts the entries after it. */
__global__ void log_arrival(unsigned *log)
{
    log[++log[0]] = blockIdx.x * blockDim.x + threadIdx.x;
}

} // namespace

START_TEST(read_past_an_allocation_is_caught)
{
    assert_caught("kernel copy_one, block (0, 0, 0), thread (0, 0, 0): ", [](bool seeded) {
        run(copy_one, 1, 1, 0, allocate<int>(1), allocate<int>(1024), seeded ? 1024 : 1023);
    });
    assert_stops("at offset 4096 of an allocation of 4096",
                 [] { run(copy_one, 1, 1, 0, allocate<int>(1), allocate<int>(1024), 1024); });
}
END_TEST

START_TEST(report_names_the_line_of_source)
{
    assert_stops("test_kernels.cu:",
                 [] { run(copy_one, 1, 1, 0, allocate<int>(1), allocate<int>(1024), 1024); });
}
END_TEST

START_TEST(memory_starts_as_poison)
{
    int *out = allocate<int>(2);
    run(read_shared, 1, 1, 16, out, 3);
    ck_assert(download(out, 2) == std::vector<int>({-1, -1}));
}
END_TEST

START_TEST(short_wait_for_copies_is_caught)
{
    assert_caught("before the cp.async to it has been waited for", [](bool seeded) {
        uint32_t *out = allocate<uint32_t>(32);
        run(seeded ? prefetch<1> : prefetch<0>, 1, 32, 1024, out,
            upload(std::vector<uint4>(64, {5, 5, 5, 5})));
        ck_assert(download(out, 32) == std::vector<uint32_t>(32, 5));
    });
}
END_TEST

START_TEST(async_copy_must_be_aligned_and_in_bounds)
{
    auto copy = [](int from_offset, int to_offset) {
        run(copy_async, 1, 1, 32, allocate<uint4>(1), allocate<char>(32) + from_offset, to_offset,
            true);
    };
    assert_passes([&] { copy(16, 16); });
    assert_stops("source of cp.async is not aligned", [&] { copy(8, 0); });
    assert_stops("offset 8 of shared memory is not aligned", [&] { copy(0, 8); });
    assert_stops("reads memory out of bounds", [&] { copy(32, 0); });
    assert_stops("writes shared memory out of bounds", [&] { copy(0, 32); });
}
END_TEST

START_TEST(async_copy_from_outside_writes_zeros)
{
    uint4 *out = allocate<uint4>(1);
    run(copy_async, 1, 1, 16, out, allocate<char>(32) + 32, 0, false);
    uint4 got = download(out, 1)[0];
    ck_assert_uint_eq(got.x | got.y | got.z | got.w, 0);
}
END_TEST

START_TEST(divergent_shuffle_is_caught)
{
    assert_caught("thread 0 waits at a shuffle for thread 16, which waits at __syncthreads",
                  [](bool seeded) {
                      run(shuffle_in_branch, 1, 32, 0, allocate<int>(16), seeded ? ~0U : 0xffffU);
                  });
    assert_stops("leaves out the calling lane",
                 [] { run(shuffle_in_branch, 1, 32, 0, allocate<int>(16), 0xffU); });
}
END_TEST

START_TEST(shuffle_from_an_exited_lane_is_caught)
{
    assert_caught("from lane 16, which takes no part", [](bool seeded) {
        run(shuffle_after_exits, 1, 32, 0, allocate<int>(16), seeded ? 16 : 8);
    });
}
END_TEST

START_TEST(mma_in_a_partial_warp_is_caught)
{
    assert_caught("mma needs all 32 lanes",
                  [](bool seeded) { run(multiply_zeros, 1, seeded ? 48 : 64, 0); });
}
END_TEST

START_TEST(conversion_out_of_range_is_caught)
{
    assert_caught("__float2ll_rn is undefined", [](bool seeded) {
        run(round_to_integer, 1, 1, 0, allocate<long long>(1), seeded ? 0x1p63F : 0x1p62F);
    });
}
END_TEST

START_TEST(blocks_warps_and_lanes_follow_the_order)
{
    const char *orders[] = {"forward", "reversed", "3"};
    set("ORDER", orders[_i]);
    unsigned *log = upload(std::vector<unsigned>(1 + 3 * 96));
    run(log_arrival, 3, 96, 0, log);
    std::vector<unsigned> got = download(log + 1, 3 * 96), ranks(got.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    ck_assert(std::is_permutation(got.begin(), got.end(), ranks.begin()));
    ck_assert_int_eq(got == ranks, _i == 0);
    ck_assert_int_eq(std::equal(got.rbegin(), got.rend(), ranks.begin()), _i == 1);
}
END_TEST

#ifdef EMULATOR_HOOKS
namespace
{

__global__ void broadcast_twice(int *out, bool wait_for_readers)
{
    int *slot = static_cast<int *>(shared_memory());
    for (unsigned writer : {0U, 63U}) {
        if (threadIdx.x == writer)
            *slot = int(writer);
        __syncthreads();
        out[threadIdx.x] = *slot;
        if (wait_for_readers)
            __syncthreads();
    }
}

__global__ void exchange_across_shuffle(int *out)
{
    int *slots = static_cast<int *>(shared_memory());
    slots[threadIdx.x] = 1;
    unsigned other = __shfl_xor_sync(~0U, threadIdx.x, 1);
    out[threadIdx.x] = slots[other];
}

struct view {
    const int *data;
};

__global__ void read_view(int *out, view v)
{
    *out = *v.data;
}

__global__ void copy_vector(uint4 *to, const char *from)
{
    *to = *reinterpret_cast<const uint4 *>(from);
}

__global__ void element_offset(int64_t *out, int row, int stride)
{
    *out = row * stride;
}

} // namespace

START_TEST(missing_barrier_is_caught)
{
    assert_caught("with no __syncthreads between them",
                  [](bool seeded) { run_exchange(32, !seeded, true); });
}
END_TEST

START_TEST(missing_barrier_before_an_overwrite_is_caught)
{
    assert_caught("of shared memory, which",
                  [](bool seeded) { run(broadcast_twice, 1, 64, 4, allocate<int>(64), !seeded); });
}
END_TEST

START_TEST(missing_warp_barrier_is_caught)
{
    assert_caught("with no __syncwarp", [](bool seeded) { run_exchange(1, false, !seeded); });
    assert_stops("with no __syncwarp",
                 [] { run(exchange_across_shuffle, 1, 32, 128, allocate<int>(32)); });
}
END_TEST

START_TEST(read_just_outside_memory_is_caught)
{
    for (int index : {-1, 5})
        assert_stops("reads memory out of bounds: 4 bytes",
                     [=] { run(copy_one, 1, 1, 0, allocate<int>(1), allocate<int>(5), index); });
    assert_caught("reads shared memory out of bounds: 4 bytes at offset 20 of 20",
                  [](bool seeded) { run(read_shared, 1, 1, 20, allocate<int>(1), 4 + seeded); });
}
END_TEST

START_TEST(foreign_pointer_inside_a_struct_is_caught)
{
    assert_caught("reads pageable host memory", [](bool seeded) {
        std::vector<int> host(1);
        run(read_view, 1, 1, 0, allocate<int>(1), view{seeded ? host.data() : upload(host)});
    });
    assert_stops("reads memory of device 0", [] {
        view first = {allocate<int>(1)};
        OK(cudaSetDevice(1));
        run(read_view, 1, 1, 0, allocate<int>(1), first);
    });
}
END_TEST

START_TEST(misaligned_vector_is_caught)
{
    assert_caught("is not aligned to 16 bytes", [](bool seeded) {
        run(copy_vector, 1, 1, 0, allocate<uint4>(1), allocate<char>(32) + (seeded ? 8 : 16));
    });
}
END_TEST

START_TEST(overflow_of_a_32_bit_index_is_caught)
{
    assert_caught("a signed product overflows", [](bool seeded) {
        run(element_offset, 1, 1, 0, allocate<int64_t>(1), seeded ? 32768 : 1024, 152064);
    });
}
END_TEST

static void add_tests_of_this_build(TCase *tests)
{
    tcase_add_test(tests, missing_barrier_is_caught);
    tcase_add_test(tests, missing_barrier_before_an_overwrite_is_caught);
    tcase_add_test(tests, missing_warp_barrier_is_caught);
    tcase_add_test(tests, read_just_outside_memory_is_caught);
    tcase_add_test(tests, foreign_pointer_inside_a_struct_is_caught);
    tcase_add_test(tests, misaligned_vector_is_caught);
    tcase_add_test(tests, overflow_of_a_32_bit_index_is_caught);
}

#else

START_TEST(missing_barrier_reads_poison)
{
    assert_passes([] { run_exchange(32, true, false); });
    int *out = allocate<int>(64);
    run(exchange, 1, 64, 256, out, 32U, false, true);
    ck_assert_int_eq(download(out, 1)[0], -1);
}
END_TEST

#ifdef EMULATOR_ASAN
START_TEST(read_just_outside_memory_is_left_to_the_sanitizer)
{
    assert_caught("AddressSanitizer", [](bool seeded) {
        run(copy_one, 1, 1, 0, allocate<int>(1), allocate<int>(5), 4 + seeded);
    });
    assert_caught("AddressSanitizer",
                  [](bool seeded) { run(read_shared, 1, 1, 20, allocate<int>(1), 4 + seeded); });
}
END_TEST
#endif

static void add_tests_of_this_build(TCase *tests)
{
    tcase_add_test(tests, missing_barrier_reads_poison);
#ifdef EMULATOR_ASAN
    tcase_add_test(tests, read_just_outside_memory_is_left_to_the_sanitizer);
#endif
}

#endif

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, read_past_an_allocation_is_caught);
    tcase_add_test(tests, report_names_the_line_of_source);
    tcase_add_test(tests, memory_starts_as_poison);
    tcase_add_test(tests, short_wait_for_copies_is_caught);
    tcase_add_test(tests, async_copy_must_be_aligned_and_in_bounds);
    tcase_add_test(tests, async_copy_from_outside_writes_zeros);
    tcase_add_test(tests, divergent_shuffle_is_caught);
    tcase_add_test(tests, shuffle_from_an_exited_lane_is_caught);
    tcase_add_test(tests, mma_in_a_partial_warp_is_caught);
    tcase_add_test(tests, conversion_out_of_range_is_caught);
    tcase_add_loop_test(tests, blocks_warps_and_lanes_follow_the_order, 0, 3);
    add_tests_of_this_build(tests);
}
