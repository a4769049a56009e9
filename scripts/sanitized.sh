#!/usr/bin/env bash
# Runs the unit suites and the cluster tests of the server and its workers under ASan with UBSan,
# and then those cluster tests under TSan. With --quick, only ASan, the shorter suites and one job,
# without the emulator. Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

export UBSAN_OPTIONS=print_stacktrace=1
# gcc 12 guesses the bounds of a loaded module's thread-local storage, and a wrong guess crashes it.
export ASAN_OPTIONS=intercept_tls_get_addr=0
# Otherwise TSan searches an ever longer list of the reports that it has suppressed.
export TSAN_OPTIONS="suppressions=$PWD/tests/thread-sanitizer.supp suppress_equal_addresses=0"

configure() {
    cmake --preset "$1" --log-level=WARNING
}

suites() {
    ctest --test-dir build/asan --output-on-failure --no-tests=error --parallel "$(nproc)" "$@"
}

configure asan
if [[ ${1:-} == --quick ]]; then
    # Instrumented, these take most of the time to build and to run.
    slow='^(kernels_twins|engine_(placement|selftest)|server_(scaling|simulation)|(emulator|cuda)_.*)$'
    mapfile -t quick < <(suites --show-only --exclude-regex "$slow" 2>/dev/null | grep -oP '#\d+: \K\S+')
    cmake --build build/asan --target nibble "${quick[@]}"
    suites --exclude-regex "$slow"
    TEST_NIBBLE=build/asan/nibble .venv/test/bin/pytest \
        tests/cluster/test_fleet.py::test_a_dead_workers_lease_moves_on
    exit
fi

cmake --build build/asan
suites
configure tsan
cmake --build build/tsan
for preset in asan tsan; do
    TEST_NIBBLE=build/$preset/nibble .venv/test/bin/pytest --numprocesses auto --dist loadfile \
        tests/cluster/test_{access,bad_steps,control,evaluation,fleet,monitoring}.py \
        tests/cluster/test_{partition,protocol,resume,same_bytes}.py \
        tests/cluster/test_{jobs_together,job_queue,worker_of_jobs}.py "$@"
done
