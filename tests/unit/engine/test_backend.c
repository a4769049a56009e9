/* Finding a GPU, and choosing between it and the CPU. No CUDA module lies beside this program. */
#include <stdlib.h>

#include "base/memory.h"
#include "fixture.h"

static void add_pci_device(const char *address, const char *vendor, const char *class)
{
    char *vendor_path = nb_format("sys/bus/pci/devices/%s/vendor", address);
    char *class_path = nb_format("sys/bus/pci/devices/%s/class", address);
    nb_test_write(vendor_path, vendor);
    nb_test_write(class_path, class);
    free(vendor_path);
    free(class_path);
}

START_TEST(probe_tells_a_card_from_a_driver_and_from_other_hardware)
{
    ck_assert_int_eq(nb_probe_gpu("."), NB_GPU_NONE);
    add_pci_device("0000:00:02.0", "0x8086\n", "0x030000\n"); /* Intel's graphics */
    add_pci_device("0000:00:03.0", "0x10de\n", "0x060400\n"); /* a bridge of NVIDIA's */
    nb_test_write("sys/bus/pci/devices/0000:00:04.0/vendor", "0x10de\n");
    ck_assert_int_eq(nb_probe_gpu("."), NB_GPU_NONE);
    add_pci_device("0000:17:00.0", "0x10de\n", "0x030200\n");
    ck_assert_int_eq(nb_probe_gpu("."), NB_GPU_CARD_ONLY);
    nb_test_write("dev/nvidiactl", "");
    ck_assert_int_eq(nb_probe_gpu("."), NB_GPU_WITH_DRIVER);
}
END_TEST

static nb_backend backend;
static nb_error err;

static bool choose(nb_device_choice choice, const char *module, nb_gpu_presence gpu)
{
    nb_device_options options = {.choice = choice, .cuda_module = module};
    return nb_backend_choose_for(&backend, &options, gpu, &err);
}

START_TEST(auto_without_a_gpu_takes_the_cpu_and_says_why)
{
    capture_log();
    ASSERT_OK(choose(NB_DEVICE_AUTO, NULL, NB_GPU_NONE), err);
    ck_assert(!backend.cuda && backend.device_count == 1);
    ck_assert(log_says("chose the CPU, as this machine has no NVIDIA GPU"));
}
END_TEST

START_TEST(auto_never_passes_over_a_gpu_that_it_cannot_use)
{
    unsetenv("CUDA_VISIBLE_DEVICES");
    ASSERT_REFUSED(choose(NB_DEVICE_AUTO, NULL, NB_GPU_WITH_DRIVER), err,
                   "install the CUDA Toolkit");
    ck_assert_ptr_nonnull(strstr(err.message, "--device cpu"));
    ASSERT_REFUSED(choose(NB_DEVICE_AUTO, NULL, NB_GPU_CARD_ONLY), err, "install NVIDIA's driver");
}
END_TEST

START_TEST(auto_takes_the_cpu_where_the_user_hid_every_gpu)
{
    capture_log();
    setenv("CUDA_VISIBLE_DEVICES", _i ? "-1" : "", 1);
    ASSERT_OK(choose(NB_DEVICE_AUTO, NULL, NB_GPU_WITH_DRIVER), err);
    ck_assert(log_says("chose the CPU, as CUDA_VISIBLE_DEVICES"));
}
END_TEST

START_TEST(cpu_never_touches_the_module)
{
    ASSERT_OK(choose(NB_DEVICE_CPU, "absent.so", NB_GPU_WITH_DRIVER), err);
    ck_assert_ptr_null(backend.cuda);
}
END_TEST

START_TEST(module_that_cannot_be_loaded_is_refused_by_name)
{
    nb_device_choice choice = _i ? NB_DEVICE_CUDA : NB_DEVICE_AUTO;
    ASSERT_REFUSED(choose(choice, "absent.so", NB_GPU_NONE), err, "absent.so does not exist");
    nb_test_write("text.so", "not a library");
    ASSERT_REFUSED(choose(choice, "text.so", NB_GPU_NONE), err, "cannot load the CUDA module");
}
END_TEST

START_TEST(threads_are_shared_out_and_each_device_gets_one)
{
    nb_device_options options = {.choice = NB_DEVICE_CPU, .device_count = 3, .thread_count = 7};
    ASSERT_OK(nb_backend_choose(&backend, &options, &err), err);
    ck_assert_int_eq(nb_backend_threads(&backend, 0), 3);
    ck_assert_int_eq(nb_backend_threads(&backend, 2), 2);
    options.thread_count = 1;
    ASSERT_OK(nb_backend_choose(&backend, &options, &err), err);
    ck_assert_int_eq(nb_backend_threads(&backend, 2), 1);
}
END_TEST

void nb_add_tests(TCase *tests)
{
    tcase_add_test(tests, probe_tells_a_card_from_a_driver_and_from_other_hardware);
    tcase_add_test(tests, auto_without_a_gpu_takes_the_cpu_and_says_why);
    tcase_add_test(tests, auto_never_passes_over_a_gpu_that_it_cannot_use);
    tcase_add_loop_test(tests, auto_takes_the_cpu_where_the_user_hid_every_gpu, 0, 2);
    tcase_add_test(tests, cpu_never_touches_the_module);
    tcase_add_loop_test(tests, module_that_cannot_be_loaded_is_refused_by_name, 0, 2);
    tcase_add_test(tests, threads_are_shared_out_and_each_device_gets_one);
}
