#include "emulator/suites/rig.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>

namespace
{

constexpr const char *ORDERS[] = {"forward", "reversed", "7"};

struct outcome {
    bool passed;
    std::string report;
};

outcome run_in_child(const char *order, const std::function<void()> &scenario)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    ck_assert_int_ge(child, 0);
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        dup2(ends[1], STDERR_FILENO);
        set("ORDER", order);
        scenario();
        _exit(0);
    }
    close(ends[1]);
    std::string report;
    char piece[512];
    for (ssize_t size = 0; (size = read(ends[0], piece, sizeof piece)) > 0;)
        report.append(piece, size_t(size));
    close(ends[0]);
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return {status == 0, report.substr(0, 1000)};
}

void assert_stops_in(const char *order, const char *words, const std::function<void()> &scenario)
{
    outcome result = run_in_child(order, scenario);
    ck_assert_msg(!result.passed, "in order %s, nothing said \"%s\"", order, words);
    ck_assert_msg(result.report.find(words) != std::string::npos,
                  "in order %s, \"%s\" does not say \"%s\"", order, result.report.c_str(), words);
}

} // namespace

void set(const char *name, const char *value)
{
    setenv((std::string("CUDA_EMULATOR_") + name).c_str(), value, 1);
}

void assert_stops(const char *words, const std::function<void()> &scenario)
{
    assert_stops_in(ORDERS[0], words, scenario);
}

void assert_passes(const std::function<void()> &scenario)
{
    for (const char *order : ORDERS) {
        outcome result = run_in_child(order, scenario);
        ck_assert_msg(result.passed, "in order %s, correct code failed: %s", order,
                      result.report.c_str());
    }
}

void assert_caught(const char *words, const std::function<void(bool)> &scenario)
{
    assert_passes([&] { scenario(false); });
    for (const char *order : ORDERS)
        assert_stops_in(order, words, [&] { scenario(true); });
}

cudaStream_t new_stream()
{
    cudaStream_t stream = nullptr;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

cudaEvent_t new_event()
{
    cudaEvent_t event = nullptr;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}
