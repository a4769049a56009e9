/* The rules of the runtime: memory, devices, streams, events and launches. */
#include <thread>

#include "emulator/suites/rig.h"

namespace
{

constexpr cudaMemcpyKind TO_DEVICE = cudaMemcpyHostToDevice, TO_HOST = cudaMemcpyDeviceToHost;

__global__ void increment(int *values)
{
    int value = __shfl_xor_sync(~0U, values[threadIdx.x ^ 1], 1);
    values[threadIdx.x] = value + 1;
}

__global__ void idle()
{
}

cudaError_t allow_shared_bytes(int size_bytes)
{
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(idle),
                                cudaFuncAttributeMaxDynamicSharedMemorySize, size_bytes);
}

void order_streams(cudaStream_t first, cudaStream_t second)
{
    cudaEvent_t event = new_event();
    OK(cudaEventRecord(event, first));
    OK(cudaStreamWaitEvent(second, event));
}

} // namespace

/* -- Memory -- */

START_TEST(host_cannot_touch_device_memory)
{
    assert_caught("the host touches memory of device 0", [](bool seeded) {
        int *memory = upload(std::vector<int>(32, 4));
        run(increment, 1, 32, 0, memory);
        ck_assert_int_eq(seeded ? *memory : download(memory, 1)[0], 5);
    });
}
END_TEST

START_TEST(each_device_has_a_capacity)
{
    set("MEMORY_MIB", "3");
    char *first = allocate<char>(2 << 20), *second = nullptr;
    ck_assert_uint_eq(uintptr_t(allocate<char>(1)) % 256, 0);
    size_t free = 0, total = 0;
    OK(cudaMemGetInfo(&free, &total));
    ck_assert(total == 3 << 20 && free == (1 << 20) - 256);

    ck_assert_int_eq(cudaMalloc(&second, 2 << 20), cudaErrorMemoryAllocation);
    ck_assert_int_eq(cudaGetLastError(), cudaErrorMemoryAllocation);
    OK(cudaGetLastError());
    OK(cudaFree(first));
    OK(cudaMalloc(&second, 2 << 20));
    OK(cudaSetDevice(7));
    OK(cudaMalloc(&second, 3 << 20));
}
END_TEST

START_TEST(freed_memory_is_gone)
{
    auto freed = [] {
        int *memory = allocate<int>(32);
        OK(cudaFree(memory));
        return memory;
    };
    assert_stops("memory that was freed", [&] { run(increment, 1, 32, 0, freed()); });
    assert_stops("freed before", [&] { cudaFree(freed()); });
    assert_stops("not the start of an allocation", [] { cudaFree(allocate<int>(32) + 1); });
    assert_stops("is pinned host memory", [] { cudaFree(allocate_pinned<int>(1)); });
}
END_TEST

START_TEST(copy_stays_inside_and_matches_its_kind)
{
    auto copy = [](size_t device_bytes, size_t host_bytes, cudaMemcpyKind kind) {
        OK(cudaMemcpyAsync(allocate<char>(device_bytes), allocate_pinned<char>(host_bytes), 8, kind,
                           new_stream()));
    };
    assert_passes([&] { copy(8, 8, TO_DEVICE); });
    assert_stops("the destination is memory out of bounds", [&] { copy(7, 8, TO_DEVICE); });
    assert_stops("the source is memory out of bounds", [&] { copy(8, 7, TO_DEVICE); });
    assert_stops("the destination is device memory, but", [&] { copy(8, 8, TO_HOST); });
    assert_stops("the source is pinned host", [&] { copy(8, 8, cudaMemcpyDeviceToDevice); });
    assert_stops("must name the direction", [&] { copy(8, 8, cudaMemcpyDefault); });
    assert_caught("overlap", [](bool seeded) {
        char *memory = allocate<char>(16);
        OK(cudaMemcpy(memory, memory + 8 - seeded, 8, cudaMemcpyDeviceToDevice));
    });
}
END_TEST

START_TEST(async_copy_of_pageable_memory_is_refused)
{
    assert_caught("the host memory is pageable", [](bool seeded) {
        int pageable = 0;
        int *host = seeded ? &pageable : allocate_pinned<int>(1);
        OK(cudaMemcpyAsync(host, allocate<int>(1), sizeof(int), TO_HOST, new_stream()));
    });
}
END_TEST

START_TEST(pageable_copy_returns_before_it_arrives)
{
    assert_caught("neither waits for the other", [](bool seeded) {
        int pageable = 5, *memory = allocate<int>(1), *result = allocate_pinned<int>(1);
        OK(cudaMemcpy(memory, &pageable, sizeof(int), TO_DEVICE));
        pageable = 6;
        if (!seeded)
            OK(cudaDeviceSynchronize());
        OK(cudaMemcpyAsync(result, memory, sizeof(int), TO_HOST, new_stream()));
        OK(cudaDeviceSynchronize());
        ck_assert_int_eq(*result, 5);
    });
}
END_TEST

START_TEST(strided_fill_keeps_to_its_rows)
{
    assert_caught("out of bounds", [](bool seeded) {
        uint8_t *memory = allocate<uint8_t>(5);
        OK(cudaMemset2DAsync(memory, 3, 1, seeded ? 3 : 2, 2, new_stream()));
        ck_assert(download(memory, 5) == std::vector<uint8_t>({1, 1, 0xff, 1, 1}));
    });
    assert_stops("exceeds the pitch",
                 [] { cudaMemset2DAsync(allocate<char>(16), 2, 0, 3, 2, new_stream()); });
}
END_TEST

/* -- Devices -- */

START_TEST(work_must_match_the_current_device)
{
    auto on_device_1 = [](const std::function<void(cudaStream_t, cudaEvent_t, int *)> &use) {
        cudaStream_t stream = new_stream();
        cudaEvent_t event = new_event();
        int *memory = allocate<int>(32);
        OK(cudaSetDevice(1));
        use(stream, event, memory);
    };
    assert_stops("the stream belongs to device 0, but this thread's current device is 1", [&] {
        on_device_1([](auto stream, auto, auto) { launch(idle, 1, 1, 0, stream); });
    });
    assert_stops("the event belongs to device 0", [&] {
        on_device_1([](auto, auto event, auto) { cudaEventRecord(event, new_stream()); });
    });
    assert_stops("argument 1 is memory of device 0", [&] {
        on_device_1([](auto, auto, auto memory) { run(increment, 1, 32, 0, memory); });
    });
}
END_TEST

START_TEST(new_thread_starts_on_device_0)
{
    assert_caught("current device is 0", [](bool seeded) {
        OK(cudaSetDevice(1));
        std::thread([=, stream = new_stream()] {
            if (!seeded)
                OK(cudaSetDevice(1));
            OK(launch(idle, 1, 1, 0, stream));
        }).join();
    });
}
END_TEST

START_TEST(eight_threads_drive_eight_devices)
{
    assert_passes([] {
        std::vector<std::thread> threads;
        for (int device = 0; device < 8; device++) {
            threads.emplace_back([=] {
                OK(cudaSetDevice(device));
                int *memory = upload(std::vector<int>(32, device));
                for (int i = 0; i < 50; i++)
                    run(increment, 1, 32, 0, memory);
                ck_assert(download(memory, 32) == std::vector<int>(32, device + 50));
            });
        }
        for (std::thread &thread : threads)
            thread.join();
        ck_assert_int_eq(cudaSetDevice(8), cudaErrorInvalidDevice);
    });
}
END_TEST

/* -- Streams and events -- */

START_TEST(streams_defer_and_read_pinned_memory_late)
{
    cudaStream_t stream = new_stream();
    int *memory = allocate<int>(1), *pinned = allocate_pinned<int>(2);
    pinned[0] = 1;
    OK(cudaMemcpyAsync(memory, pinned, sizeof(int), TO_DEVICE, stream));
    OK(cudaMemcpyAsync(pinned + 1, memory, sizeof(int), TO_HOST, stream));
    pinned[0] = 2;
    ck_assert_int_eq(cudaStreamQuery(stream), cudaErrorNotReady);
    OK(cudaGetLastError());
    ck_assert_int_eq(pinned[1], -1);
    OK(cudaStreamQuery(stream));
    ck_assert_int_eq(pinned[1], 2);
}
END_TEST

START_TEST(missing_stream_wait_is_caught)
{
    assert_caught("neither waits for the other", [](bool seeded) {
        cudaStream_t producer = new_stream(), consumer = new_stream();
        int *memory = allocate<int>(1), *result = allocate_pinned<int>(1);
        OK(cudaMemsetAsync(memory, 0, sizeof(int), producer));
        if (!seeded)
            order_streams(producer, consumer);
        OK(cudaMemcpyAsync(result, memory, sizeof(int), TO_HOST, consumer));
        OK(cudaStreamSynchronize(consumer));
        OK(cudaStreamSynchronize(producer));
        ck_assert_int_eq(*result, 0);
    });
}
END_TEST

#ifdef EMULATOR_HOOKS
START_TEST(refill_before_a_kernel_has_finished_is_caught)
{
    assert_caught("neither waits for the other", [](bool seeded) {
        cudaStream_t compute = new_stream(), copy = new_stream();
        int *memory = allocate<int>(32);
        OK(launch(increment, 1, 32, 0, compute, memory));
        if (!seeded)
            order_streams(compute, copy);
        OK(cudaMemsetAsync(memory, 0, sizeof(int), copy));
        ck_assert_int_eq(download(memory, 1)[0], 0);
    });
}
END_TEST
#endif

START_TEST(wait_binds_to_the_record_before_it)
{
    /* The event is recorded only after the wait, or once more after it. */
    for (bool was_recorded : {false, true}) {
        assert_stops("neither waits for the other", [=] {
            cudaStream_t first = new_stream(), second = new_stream();
            cudaEvent_t event = new_event();
            char *memory = allocate<char>(1);
            if (was_recorded)
                OK(cudaEventRecord(event, first));
            OK(cudaStreamWaitEvent(second, event));
            OK(cudaMemsetAsync(memory, 1, 1, first));
            OK(cudaEventRecord(event, first));
            OK(cudaMemsetAsync(memory, 2, 1, second));
            OK(cudaDeviceSynchronize());
        });
    }
}
END_TEST

START_TEST(waiting_for_an_event_runs_no_more_than_it_needs)
{
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    int *memory = upload(std::vector<int>{3}), *pinned = allocate_pinned<int>(2);
    OK(cudaMemcpyAsync(pinned, memory, sizeof(int), TO_HOST, stream));
    OK(cudaEventRecord(event, stream));
    OK(cudaMemcpyAsync(pinned + 1, memory, sizeof(int), TO_HOST, stream));
    OK(cudaEventSynchronize(event));
    ck_assert(pinned[0] == 3 && pinned[1] == -1);
}
END_TEST

START_TEST(only_live_non_blocking_streams_are_allowed)
{
    assert_stops("the default stream is not allowed", [] { launch(idle, 1, 1, 0, nullptr); });
    assert_stops("the stream was destroyed", [] {
        cudaStream_t stream = new_stream();
        OK(cudaStreamDestroy(stream));
        launch(idle, 1, 1, 0, stream);
    });
    assert_stops("must be cudaStreamNonBlocking", [] {
        cudaStream_t stream = nullptr;
        cudaStreamCreateWithFlags(&stream, cudaStreamDefault);
    });
}
END_TEST

/* -- Launches -- */

START_TEST(host_pointer_in_a_launch_is_caught)
{
    assert_caught("the launch of increment: argument 1 is pageable host memory", [](bool seeded) {
        std::vector<int> host(32);
        run(increment, 1, 32, 0, seeded ? host.data() : upload(host));
    });
    assert_stops("argument 1 is pinned host memory",
                 [] { run(increment, 1, 32, 0, allocate_pinned<int>(32)); });
}
END_TEST

START_TEST(launch_limits_hold)
{
    auto enqueue = [](dim3 grid, dim3 block) { OK(launch(idle, grid, block, 0, new_stream())); };
    assert_passes([&] { enqueue({INT32_MAX, 65535, 65535}, {4, 4, 64}); });
    assert_stops("the grid, (0, 1, 1), is empty", [&] { enqueue(0, 1); });
    assert_stops("the grid, (2147483648, 1, 1), exceeds", [&] { enqueue(1U << 31, 1); });
    assert_stops("the grid, (1, 65536, 1), exceeds", [&] { enqueue({1, 65536}, 1); });
    assert_stops("the grid, (1, 1, 65536), exceeds", [&] { enqueue({1, 1, 65536}, 1); });
    assert_stops("the block, (1, 1, 65), exceeds", [&] { enqueue(1, {1, 1, 65}); });
    assert_stops("the block has 1056 threads", [&] { enqueue(1, {32, 33}); });
}
END_TEST

START_TEST(shared_memory_over_the_cards_limit_is_caught)
{
    const std::pair<const char *, int> limits[] = {
        {"4090", 101376}, {"a100", 166912}, {"h100", 232448}};
    set("CARD", limits[_i].first);
    assert_caught("bytes of shared memory exceed the limit of", [&](bool seeded) {
        OK(allow_shared_bytes(limits[_i].second + seeded));
        run(idle, 1, 1, size_t(limits[_i].second));
    });
}
END_TEST

START_TEST(shared_memory_over_48_kb_is_asked_for_on_each_device)
{
    assert_caught("may have on device 1; ask with cudaFuncSetAttribute", [](bool seeded) {
        OK(allow_shared_bytes(49153));
        run(idle, 1, 1, 49153);
        OK(cudaSetDevice(1));
        run(idle, 1, 1, seeded ? 49153 : 49152);
    });
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, host_cannot_touch_device_memory);
    tcase_add_test(tests, each_device_has_a_capacity);
    tcase_add_test(tests, freed_memory_is_gone);
    tcase_add_test(tests, copy_stays_inside_and_matches_its_kind);
    tcase_add_test(tests, async_copy_of_pageable_memory_is_refused);
    tcase_add_test(tests, pageable_copy_returns_before_it_arrives);
    tcase_add_test(tests, strided_fill_keeps_to_its_rows);
    tcase_add_test(tests, work_must_match_the_current_device);
    tcase_add_test(tests, new_thread_starts_on_device_0);
    tcase_add_test(tests, eight_threads_drive_eight_devices);
    tcase_add_test(tests, streams_defer_and_read_pinned_memory_late);
    tcase_add_test(tests, missing_stream_wait_is_caught);
#ifdef EMULATOR_HOOKS
    tcase_add_test(tests, refill_before_a_kernel_has_finished_is_caught);
#endif
    tcase_add_test(tests, wait_binds_to_the_record_before_it);
    tcase_add_test(tests, waiting_for_an_event_runs_no_more_than_it_needs);
    tcase_add_test(tests, only_live_non_blocking_streams_are_allowed);
    tcase_add_test(tests, host_pointer_in_a_launch_is_caught);
    tcase_add_test(tests, launch_limits_hold);
    tcase_add_loop_test(tests, shared_memory_over_the_cards_limit_is_caught, 0, 3);
    tcase_add_test(tests, shared_memory_over_48_kb_is_asked_for_on_each_device);
}
