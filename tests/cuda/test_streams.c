/* Devices, streams and copies, and what each says when it cannot work. */
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "emulated.h"

static const nb_kernel_limits no_limits;

static size_t free_bytes_of(nb_device *device)
{
    nb_error err;
    size_t size_bytes = 0;
    ASSERT_OK(emulated_module()->free_bytes(device, &size_bytes, &err), err);
    return size_bytes;
}

START_TEST(a_missing_driver_is_named)
{
    emulate("DRIVER", "none");
    int count = -1;
    nb_error err;
    ASSERT_REFUSED(emulated_module()->count_devices(&count, &err), err, "no NVIDIA driver");
    ck_assert_int_eq(count, 0);
}
END_TEST

START_TEST(an_old_driver_is_named)
{
    emulate("DRIVER", "old");
    int count = -1;
    nb_error err;
    ASSERT_REFUSED(emulated_module()->count_devices(&count, &err), err, "driver supports CUDA");
}
END_TEST

START_TEST(a_driver_without_a_card_is_no_failure)
{
    emulate("DEVICES", "0");
    int count = -1;
    nb_error err;
    ASSERT_OK(emulated_module()->count_devices(&count, &err), err);
    ck_assert_int_eq(count, 0);
}
END_TEST

START_TEST(a_card_without_bf16_is_refused_by_name)
{
    emulate("CARD", "t4");
    nb_error err;
    ASSERT_REFUSED(emulated_module()->kernels->device_open(0, 1, &err), err, "T4, is sm_75");
}
END_TEST

START_TEST(the_kind_holds_all_that_decides_the_bits)
{
    emulate("CARD", "h100");
    gpu g = gpu_open(0, &no_limits);
    ck_assert_ptr_nonnull(strstr(g.op->device_kind(g.device), "cuda sm_90, 132 SMs, cuBLAS 1"));
    ck_assert(g.op->measure_peak_flops(g.device) > 0);
    gpu_close(&g);
}
END_TEST

START_TEST(shapes_that_it_cannot_do_are_refused_by_name)
{
    gpu g = gpu_open(0, &no_limits);
    nb_error err;
    const nb_kernel_limits odd_head = {NB_HEADS(4, 4, 80)}, odd_width = {.hidden_size = 100};
    ASSERT_REFUSED(g.op->stream_open(g.device, &odd_head, &err), err, "head size is 80");
    ASSERT_REFUSED(g.op->stream_open(g.device, &odd_width, &err), err, "a width of 100");
    g.op->glu(g.s, gpu_matrix(&g, NB_BF16, 2, 12), gpu_matrix(&g, NB_BF16, 2, 12),
              gpu_matrix(&g, NB_BF16, 2, 12), NB_SILU);
    ASSERT_REFUSED(g.op->synchronize(g.s, &err), err, "glu has rows of 12 values");
    gpu_close(&g);
}
END_TEST

START_TEST(a_stream_takes_the_memory_that_it_announces)
{
    const nb_kernel_limits limits = {.token_count = 300,
                                     .key_count = 300,
                                     .feature_count = 512,
                                     .hidden_size = 128,
                                     .vocab_size = 1001,
                                     .loss_row_count = 300,
                                     NB_HEADS(2, 1, 64),
                                     .rank = 5};
    gpu witness = gpu_open(0, &no_limits);
    size_t free_bytes = free_bytes_of(witness.device);
    gpu g = gpu_open(0, &limits);
    ck_assert_uint_eq(free_bytes - free_bytes_of(witness.device),
                      NB_ROUND_UP(g.op->scratch_bytes(NULL, &limits), 256));
    gpu_close(&g);
    ck_assert_uint_eq(free_bytes_of(witness.device), free_bytes);
    gpu_close(&witness);
}
END_TEST

static const char *const opening_calls[] = {
    "cudaStreamCreateWithPriority:1",
    "cudaStreamCreateWithFlags:1",
    "cudaEventCreateWithFlags:4",
    "cudaMalloc:1",
    "cudaMalloc:2",
    "cudaMallocHost:2",
    "cudaEventCreateWithFlags:1",
    "cublasLtCreate:1",
};

START_TEST(a_failed_opening_leaves_nothing_behind)
{
    emulate("FAIL_CALL", opening_calls[_i]);
    const nb_cuda_module *module = emulated_module();
    nb_error err;
    nb_device *device = module->kernels->device_open(1, 1, &err);
    size_t free_bytes = free_bytes_of(device);
    ASSERT_REFUSED(module->kernels->stream_open(device, &no_limits, &err), err, "GPU 1 failed in");
    ck_assert_uint_eq(free_bytes_of(device), free_bytes);
    module->kernels->device_close(device);

    /* Nor an error for the next launch to find. */
    gpu g = gpu_open(1, &no_limits);
    g.op->copy(g.s, gpu_matrix(&g, NB_BF16, 1, 8), gpu_matrix(&g, NB_BF16, 1, 8));
    gpu_wait(&g);
    gpu_close(&g);
}
END_TEST

START_TEST(a_kernel_fault_is_reported_from_then_on)
{
    emulate("FAULT_LAUNCH", "1");
    gpu g = gpu_open(0, &no_limits);
    nb_tensor y = gpu_matrix(&g, NB_BF16, 1, 8), x = gpu_matrix(&g, NB_BF16, 1, 8);
    for (int i = 0; i < 2; i++) {
        nb_error err;
        g.op->copy(g.s, y, x);
        ASSERT_REFUSED(g.op->synchronize(g.s, &err), err, "GPU 0 failed in a kernel or a copy");
    }
    gpu_close(&g);
}
END_TEST

/* In pieces that fill the pinned buffers several times, with no wait between them. */
START_TEST(copies_of_any_size_arrive_in_order)
{
    enum { TOTAL_BYTES = 13 << 20 };
    const size_t ends[] = {0, 1, 300, 3 << 20, (12 << 20) + 7, TOTAL_BYTES};
    uint64_t *sent = nb_alloc(TOTAL_BYTES, 1);
    char *received = nb_alloc(TOTAL_BYTES, 1);
    for (size_t i = 0; i < TOTAL_BYTES / sizeof *sent; i++)
        sent[i] = nb_mix(1, i);

    gpu g = gpu_open(0, &no_limits);
    char *memory = gpu_bytes(&g, TOTAL_BYTES);
    for (size_t i = 0, first = 0; i < NB_COUNT(ends); first = ends[i++]) {
        g.op->upload(g.s, memory + first, (char *)sent + first, ends[i] - first);
        g.op->download(g.s, received + first, memory + first, ends[i] - first);
    }
    gpu_wait(&g);
    ck_assert(memcmp(received, sent, TOTAL_BYTES) == 0);
    gpu_close(&g);
    free(sent);
    free(received);
}
END_TEST

/* The emulator stops at any access of one queue that is not ordered after the other's. With so many
 * words, the loss's scratch memory covers both rooms. */
START_TEST(decoding_ahead_waits_for_a_loss_that_uses_its_rooms)
{
    enum { ROWS = 32, WIDTH = 8, WORDS = 64 };
    gpu g = gpu_open(0, &(nb_kernel_limits){ROWS, .feature_count = WIDTH, .hidden_size = WIDTH,
                                            .vocab_size = WORDS, .loss_row_count = ROWS});
    const int32_t labels[ROWS] = {0};
    const nb_tensor absent = {0}, indices = gpu_matrix_of(&g, NB_I32, 1, ROWS, labels);
    nb_tensor x = gpu_matrix(&g, NB_BF16, ROWS, WIDTH), y = gpu_matrix(&g, NB_BF16, ROWS, WORDS);
    nb_weight head = {NB_WEIGHT_F16, WORDS, WIDTH,
                      .values = gpu_matrix(&g, NB_BF16, WORDS, WIDTH).data};
    const nb_linear linear = {.parts = {{.weight = head}}, .part_count = 1};
    for (int i = 0; i < 3; i++) {
        g.op->head_loss(g.s, gpu_matrix(&g, NB_F32, 1, ROWS), absent, x, &head, indices, 1, 0);
        g.op->linear(g.s, y, absent, x, absent, &linear, &(nb_dropout){0});
    }
    gpu_wait(&g);
    gpu_close(&g);
}
END_TEST

static void *zero_a_tensor(void *argument)
{
    const gpu *g = argument;
    nb_tensor t = gpu_matrix(g, NB_I64, 1, 1);
    g->op->zero(g->s, t);
    return t.data;
}

START_TEST(a_stream_may_pass_between_threads_and_devices)
{
    gpu third = gpu_open(3, &no_limits), first = gpu_open(1, &no_limits);
    pthread_t thread;
    void *memory = NULL;
    ck_assert_int_eq(pthread_create(&thread, NULL, zero_a_tensor, &third), 0);
    ck_assert_int_eq(pthread_join(thread, &memory), 0);
    int64_t value = -1;
    gpu_read(&third, &value, memory, sizeof value);
    ck_assert_int_eq(value, 0);
    gpu_close(&first);
    gpu_close(&third);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, a_missing_driver_is_named);
    tcase_add_test(tests, an_old_driver_is_named);
    tcase_add_test(tests, a_driver_without_a_card_is_no_failure);
    tcase_add_test(tests, a_card_without_bf16_is_refused_by_name);
    tcase_add_test(tests, the_kind_holds_all_that_decides_the_bits);
    tcase_add_test(tests, shapes_that_it_cannot_do_are_refused_by_name);
    tcase_add_test(tests, a_stream_takes_the_memory_that_it_announces);
    tcase_add_loop_test(tests, a_failed_opening_leaves_nothing_behind, 0, NB_COUNT(opening_calls));
    tcase_add_test(tests, a_kernel_fault_is_reported_from_then_on);
    tcase_add_test(tests, copies_of_any_size_arrive_in_order);
    tcase_add_test(tests, decoding_ahead_waits_for_a_loss_that_uses_its_rooms);
    tcase_add_test(tests, a_stream_may_pass_between_threads_and_devices);
}
