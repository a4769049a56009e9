#include "server/coordinator/coordinator.h"
#include "support/suite.h"

enum { A = 1, B, C, TOKENS = 1000 };

static nb_coordinator *coordinator;
static int64_t now_ms;
static nb_actions last;

static void send(nb_fleet_event event)
{
    last = nb_coordinator_handle(coordinator, &event, now_ms);
}

/* The last event's action of this kind, or NULL. */
static const nb_action *action(nb_action_kind kind)
{
    for (size_t i = 0; i < last.count; i++)
        if (last.items[i].kind == kind)
            return &last.items[i];
    return NULL;
}

#define ASSERT_GRANT(who, which)                                                     \
    ck_assert(action(NB_ACTION_GRANT) && action(NB_ACTION_GRANT)->worker == (who) && \
              action(NB_ACTION_GRANT)->micro_batch == (which))

static void start_step(size_t count, bool audited)
{
    nb_task tasks[16];
    for (size_t i = 0; i < count; i++)
        tasks[i] = (nb_task){TOKENS, audited};
    send((nb_fleet_event){
        .kind = NB_EVENT_STEP_STARTED, .step.tasks = tasks, .step.task_count = count});
}

static void ask_as(uint64_t worker, uint64_t process, uint64_t device_kind)
{
    send((nb_fleet_event){.kind = NB_EVENT_LEASE_WANTED,
                          .worker = worker,
                          .request.process = process,
                          .request.device_kind = device_kind,
                          .request.device_count = 1});
}

static void ask(uint64_t worker)
{
    ask_as(worker, worker, 0);
}

static uint64_t lease_of(uint64_t worker)
{
    return nb_coordinator_lease_of(coordinator, worker);
}

static void extend(uint64_t worker)
{
    send((nb_fleet_event){
        .kind = NB_EVENT_EXTENSION_WANTED, .worker = worker, .extension.lease = lease_of(worker)});
}

static void extend_while_draining(uint64_t worker)
{
    send((nb_fleet_event){.kind = NB_EVENT_EXTENSION_WANTED,
                          .worker = worker,
                          .extension = {lease_of(worker), .draining = true}});
}

static void fail_first_micro_batch(uint64_t worker)
{
    send((nb_fleet_event){
        .kind = NB_EVENT_MICRO_BATCH_FAILED, .worker = worker, .failure.lease = lease_of(worker)});
}

static nb_fleet_event contribution_of(uint64_t worker)
{
    return (nb_fleet_event){.kind = NB_EVENT_CONTRIBUTION_ARRIVED,
                            .worker = worker,
                            .contribution.lease = lease_of(worker)};
}

static void send_with(nb_fleet_event event, const char *micro_batches)
{
    uint32_t indices[16];
    event.contribution.count = strlen(micro_batches);
    for (size_t i = 0; micro_batches[i]; i++)
        indices[i] = (uint32_t)(micro_batches[i] - '0');
    event.contribution.micro_batches = indices;
    send(event);
}

/* "02" stands for micro-batches 0 and 2. Returns whether the sum counts. */
static bool hand_in_digest(uint64_t worker, const char *micro_batches, uint8_t digest)
{
    nb_fleet_event event = contribution_of(worker);
    event.contribution.digest.bytes[0] = digest;
    send_with(event, micro_batches);
    return action(NB_ACTION_ADD_TO_SUM);
}

static bool hand_in(uint64_t worker, const char *micro_batches)
{
    return hand_in_digest(worker, micro_batches, 0);
}

static void progress(uint64_t worker, uint64_t done_tokens)
{
    send((nb_fleet_event){
        .kind = NB_EVENT_PROGRESS, .worker = worker, .progress = {lease_of(worker), done_tokens}});
}

static void die(uint64_t worker)
{
    send((nb_fleet_event){.kind = NB_EVENT_WORKER_LEFT, .worker = worker});
}

static void wait_ms(int64_t duration_ms)
{
    now_ms += duration_ms;
    send((nb_fleet_event){.kind = NB_EVENT_TICK});
}

START_TEST(a_step_is_applied_when_its_last_micro_batch_is_in)
{
    ask(A);
    ck_assert_uint_eq(last.count, 0);
    start_step(3, false);
    ASSERT_GRANT(A, 0);
    ask(B);
    ASSERT_GRANT(B, 1);
    extend(A);
    ASSERT_GRANT(A, 2);
    extend(B);
    ck_assert(action(NB_ACTION_REFUSE));
    ck_assert(hand_in(B, "1") && !action(NB_ACTION_APPLY_STEP));
    ck_assert(hand_in(A, "20") && action(NB_ACTION_APPLY_STEP));
}
END_TEST

START_TEST(a_sum_with_a_foreign_or_repeated_micro_batch_does_not_count)
{
    static const char *const sums[] = {"01", "00", "09", ""};
    start_step(2, false);
    ask(A);
    ask(B);
    ck_assert(!hand_in(A, sums[_i]));
    ask(C);
    ASSERT_GRANT(C, 0);
}
END_TEST

START_TEST(a_dead_workers_set_moves_on_at_once)
{
    start_step(1, false);
    ask(A);
    ask(B);
    die(A);
    ASSERT_GRANT(B, 0);
}
END_TEST

START_TEST(a_frozen_workers_whole_set_is_copied_and_counts_once)
{
    start_step(2, false);
    ask(A);
    extend(A);
    nb_fleet_event late = contribution_of(A);
    ask(B);
    wait_ms(NB_STALL_MS - 1);
    ck_assert_uint_eq(last.count, 0);
    wait_ms(1);
    ASSERT_GRANT(B, 0);
    extend(B);
    ASSERT_GRANT(B, 1);
    ck_assert(hand_in(B, "01"));
    ck_assert(action(NB_ACTION_CANCEL) && action(NB_ACTION_CANCEL)->worker == A);
    send_with(late, "01");
    ck_assert_uint_eq(last.count, 0);
}
END_TEST

START_TEST(part_of_a_set_does_not_count_while_a_twin_sums_all_of_it)
{
    start_step(2, false);
    ask(A);
    extend(A);
    ask(B);
    wait_ms(NB_STALL_MS);
    ck_assert(!hand_in(B, "0"));
    ck_assert(hand_in(A, "01"));
}
END_TEST

START_TEST(a_slow_worker_that_shows_progress_keeps_its_lease)
{
    start_step(1, false);
    ask(A);
    ask(B);
    for (uint64_t second = 1; second <= 600; second++) {
        wait_ms(1000);
        ck_assert_uint_eq(last.count, 0);
        progress(A, second);
    }
    ck_assert(hand_in(A, "0"));
}
END_TEST

START_TEST(a_straggler_is_overtaken_and_then_passed_over)
{
    start_step(2, false);
    ask(A);
    ask(B);
    wait_ms(500);
    ck_assert(hand_in(A, "0"));
    ask(A);
    progress(B, TOKENS / 10);
    wait_ms(100);
    ASSERT_GRANT(A, 1);
    now_ms += 500;
    ck_assert(hand_in(A, "1"));

    ask(A);
    ask(B);
    start_step(2, false);
    ck_assert(last.count == 1 && nb_coordinator_lease_of(coordinator, B) == 0);
    wait_ms(NB_STALL_MS); /* until the quick one stalls */
    ck_assert(nb_coordinator_lease_of(coordinator, B) != 0);
}
END_TEST

START_TEST(an_old_sum_is_not_extended)
{
    start_step(3, false);
    ask(A);
    now_ms += 1999;
    extend(A);
    ASSERT_GRANT(A, 1);
    now_ms += 1;
    extend(A);
    ck_assert(action(NB_ACTION_REFUSE));
}
END_TEST

START_TEST(a_failed_micro_batch_goes_to_another_worker_and_then_stops_the_job)
{
    start_step(2, false);
    ask(A);
    ask(B);
    fail_first_micro_batch(A);
    ck_assert(action(NB_ACTION_NOTE_RETRY));
    ask(A);
    ck_assert_uint_eq(last.count, 0);
    ck_assert(hand_in(B, "1"));
    ask(B);
    ASSERT_GRANT(B, 0);
    fail_first_micro_batch(B);
    ck_assert(action(NB_ACTION_STOP_FAILING));
}
END_TEST

static void ask_and_wait(uint64_t worker)
{
    int64_t asked_ms = now_ms;
    for (ask(worker); !action(NB_ACTION_GRANT); wait_ms(100))
        ck_assert_int_lt(now_ms - asked_ms, 60000);
}

START_TEST(a_micro_batch_that_alone_kills_workers_stops_the_job)
{
    start_step(10, false);
    int death_count = 0;
    for (uint64_t worker = 1; !action(NB_ACTION_STOP_LETHAL); worker++) {
        ck_assert_uint_lt(worker, 25);
        ask_and_wait(worker);
        char given[] = {(char)('0' + action(NB_ACTION_GRANT)->micro_batch), '\0'};
        if (given[0] == '3')
            death_count++;
        else
            ck_assert(hand_in(worker, given));
        die(worker);
    }
    ck_assert_uint_eq(action(NB_ACTION_STOP_LETHAL)->micro_batch, 3);
    ck_assert_int_ge(death_count, 6);
}
END_TEST

/* By then the worker has been given its next micro-batch, which is innocent. */
START_TEST(so_does_one_that_kills_in_backward)
{
    start_step(10, false);
    for (uint64_t worker = 1; !action(NB_ACTION_STOP_LETHAL); worker++) {
        ck_assert_uint_lt(worker, 25);
        ask_and_wait(worker);
        char given[] = {(char)('0' + action(NB_ACTION_GRANT)->micro_batch), '\0'};
        if (given[0] == '0')
            extend(worker);
        else
            ck_assert(hand_in(worker, given));
        die(worker);
    }
    ck_assert_uint_eq(action(NB_ACTION_STOP_LETHAL)->micro_batch, 0);
}
END_TEST

/* After it, a few deaths on one micro-batch cannot be chance. */
static void do_uneventful_steps(void)
{
    enum { EARLIER = 1000 };
    for (int step = 0; step < 100; step++) {
        start_step(1, false);
        ask(EARLIER);
        ck_assert(hand_in(EARLIER, "0"));
    }
    send((nb_fleet_event){
        .kind = NB_EVENT_WORKER_LEFT, .worker = EARLIER, .departure.draining = true});
}

static void join(uint64_t worker)
{
    send((nb_fleet_event){.kind = NB_EVENT_WORKER_JOINED, .worker = worker});
}

static uint64_t await_taker(void)
{
    for (int64_t since_ms = now_ms; !action(NB_ACTION_GRANT); wait_ms(100))
        ck_assert_int_lt(now_ms - since_ms, 60000);
    return action(NB_ACTION_GRANT)->worker;
}

START_TEST(a_suspect_goes_to_the_longest_lived_and_is_convicted_only_after_all_have_tried)
{
    enum { FLEET = 12 };
    do_uneventful_steps();
    for (uint64_t worker = 1; worker <= FLEET; worker++)
        ask(worker);
    start_step(1, false);

    uint64_t taker = 0, last_taker = 0, last_id = FLEET;
    bool has_tried[FLEET + 1] = {false};
    for (int death_count = 0; !action(NB_ACTION_STOP_LETHAL); death_count++) {
        ck_assert(death_count < 3 * FLEET);
        taker = await_taker();
        if (death_count >= 2) {
            ck_assert_uint_gt(taker, last_taker);
            last_taker = taker;
        }
        has_tried[taker <= FLEET ? taker : 0] = true;
        ask(++last_id); /* its supervisor is quick */
        die(taker);
    }
    for (int worker = 1; worker <= FLEET; worker++)
        ck_assert(has_tried[worker]);
}
END_TEST

START_TEST(a_worker_that_is_still_loading_is_waited_for_and_then_comes_first)
{
    do_uneventful_steps();
    join(A);
    start_step(1, false);
    uint64_t worker = B;
    for (; worker < 30; worker++) {
        ask_and_wait(worker);
        die(worker);
        ck_assert(!action(NB_ACTION_STOP_LETHAL));
    }
    ask_and_wait(worker);
    ask(worker + 1);
    ask(A);
    die(worker);
    ASSERT_GRANT(A, 0);
}
END_TEST

START_TEST(a_suspect_is_not_copied_from_its_eldest_unless_that_one_stalls)
{
    start_step(1, false);
    for (uint64_t worker = 10; worker < 12; worker++) {
        ask(worker);
        die(worker);
    }
    ask(A);
    ask(B);
    ask(C);
    wait_ms(NB_STALL_MS - 1);
    ck_assert(!action(NB_ACTION_GRANT));
    wait_ms(1);
    ASSERT_GRANT(B, 0);
}
END_TEST

START_TEST(workers_that_die_with_or_without_it_never_convict_a_micro_batch)
{
    static const int64_t lives_ms[] = {300, 900, 5000, 120000};
    do_uneventful_steps();
    start_step(1, false);
    int taken_count = 0;
    for (uint64_t worker = 1; worker <= 200; worker++) {
        ask(worker);
        for (int tenth = 0; tenth < 10; tenth++)
            wait_ms(lives_ms[_i] / 10);
        taken_count += nb_coordinator_lease_of(coordinator, worker) != 0;
        die(worker);
        ck_assert(!action(NB_ACTION_STOP_LETHAL));
    }
    ck_assert_int_gt(taken_count, 190);
}
END_TEST

static void take_turn(int64_t duration_ms, int64_t upload_ms)
{
    ask(A);
    char given[] = {(char)('0' + action(NB_ACTION_GRANT)->micro_batch), '\0'};
    now_ms += duration_ms;
    nb_fleet_event event = contribution_of(A);
    event.contribution.upload_ms = upload_ms;
    send_with(event, given);
}

static void evaluate_quickly(void)
{
    nb_task task = {.token_count = TOKENS};
    for (int round = 0; round < 10; round++) {
        send((nb_fleet_event){.kind = NB_EVENT_STEP_STARTED,
                              .step.tasks = &task,
                              .step.task_count = 1,
                              .step.work = NB_WORK_LOSS});
        take_turn(100, 0);
    }
}

START_TEST(an_evaluation_does_not_make_a_slow_link_seem_fast)
{
    start_step(1, false);
    take_turn(1000, 500);
    evaluate_quickly();
    start_step(2, false);
    ask(A);
    now_ms += 5000;
    extend(A);
    ASSERT_GRANT(A, 1);
}
END_TEST

START_TEST(an_evaluation_does_not_make_a_worker_seem_quicker_than_its_equal)
{
    start_step(2, false);
    ask(B);
    take_turn(1000, 0);
    ck_assert(hand_in(B, "0"));
    evaluate_quickly();
    start_step(1, false);
    ask(B);
    ASSERT_GRANT(B, 0);
}
END_TEST

START_TEST(workers_that_all_die_young_do_not_stop_the_job)
{
    start_step(4, false);
    for (uint64_t worker = 1; worker < 200; worker++) {
        ask(worker);
        die(worker);
        ck_assert(!action(NB_ACTION_STOP_LETHAL));
    }
}
END_TEST

START_TEST(an_outage_that_takes_every_twin_is_not_blamed_on_the_data)
{
    do_uneventful_steps();
    for (uint64_t worker = 1; worker <= 8; worker++)
        ask(worker);
    start_step(1, false);
    for (int stall = 0; stall < 3; stall++) /* the copies double each time */
        wait_ms(NB_STALL_MS);
    for (uint64_t worker = 1; worker <= 8; worker++) {
        ck_assert(nb_coordinator_lease_of(coordinator, worker));
        die(worker);
        ck_assert(!action(NB_ACTION_STOP_LETHAL));
    }
}
END_TEST

START_TEST(a_draining_worker_takes_no_new_work_but_completes_a_copied_set)
{
    start_step(3, false);
    ask(A);
    extend(A);
    ask(B);
    ck_assert(hand_in(B, "2"));
    ask(B);
    wait_ms(NB_STALL_MS);
    extend_while_draining(B);
    ASSERT_GRANT(B, 1);
    ck_assert(hand_in(B, "01"));

    start_step(2, false);
    ask(B);
    extend_while_draining(B);
    ck_assert(action(NB_ACTION_REFUSE));
}
END_TEST

START_TEST(a_worker_that_failed_on_a_micro_batch_is_not_its_auditor)
{
    ask(A);
    ask(B);
    start_step(1, true);
    fail_first_micro_batch(A);
    ask(A);
    ck_assert(hand_in(B, "0") && action(NB_ACTION_NOTE_UNAUDITED));
}
END_TEST

/* A has given a sum of digest 1 for the step's one, audited micro-batch, and B now holds it. */
static void begin_audit(void)
{
    ask(A);
    ask(B);
    start_step(1, true);
    ck_assert(!hand_in_digest(A, "0", 1));
    ASSERT_GRANT(B, 0);
}

START_TEST(an_audited_sum_counts_when_a_second_worker_agrees)
{
    begin_audit();
    ck_assert(hand_in_digest(B, "0", 1) && !action(NB_ACTION_DROP_WORKER));
}
END_TEST

START_TEST(a_third_run_names_the_faulty_worker)
{
    begin_audit();
    ask(C);
    ck_assert(!hand_in_digest(B, "0", 2));
    ASSERT_GRANT(C, 0);
    ck_assert(hand_in_digest(C, "0", (uint8_t)_i));
    ck_assert_uint_eq(action(NB_ACTION_DROP_WORKER)->worker, _i == 1 ? B : A);
}
END_TEST

START_TEST(sums_that_differ_stop_the_job_if_no_third_worker_of_the_kind_is_there)
{
    begin_audit();
    ask_as(C, C, 99);
    ck_assert(!hand_in_digest(B, "0", 2) && action(NB_ACTION_STOP_DISPUTED));
}
END_TEST

START_TEST(a_worker_that_joins_again_cannot_confirm_its_own_sum)
{
    begin_audit();
    die(A);
    ask_as(C, A, 0);
    wait_ms(NB_STALL_MS);
    ck_assert_uint_eq(last.count, 0);
}
END_TEST

START_TEST(a_hung_auditor_is_not_waited_for)
{
    begin_audit();
    ask(A);
    wait_ms(6000);
    ASSERT_GRANT(A, 0);
    ck_assert(hand_in_digest(A, "0", 1) && action(NB_ACTION_NOTE_UNAUDITED));
}
END_TEST

static void set_up(void)
{
    coordinator = nb_coordinator_new(0);
}

static void tear_down(void)
{
    nb_coordinator_free(coordinator);
}

void nb_add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, a_step_is_applied_when_its_last_micro_batch_is_in);
    tcase_add_loop_test(tests, a_sum_with_a_foreign_or_repeated_micro_batch_does_not_count, 0, 4);
    tcase_add_test(tests, a_dead_workers_set_moves_on_at_once);
    tcase_add_test(tests, a_frozen_workers_whole_set_is_copied_and_counts_once);
    tcase_add_test(tests, part_of_a_set_does_not_count_while_a_twin_sums_all_of_it);
    tcase_add_test(tests, a_slow_worker_that_shows_progress_keeps_its_lease);
    tcase_add_test(tests, a_straggler_is_overtaken_and_then_passed_over);
    tcase_add_test(tests, an_old_sum_is_not_extended);
    tcase_add_test(tests, a_failed_micro_batch_goes_to_another_worker_and_then_stops_the_job);
    tcase_add_test(tests, a_micro_batch_that_alone_kills_workers_stops_the_job);
    tcase_add_test(tests, so_does_one_that_kills_in_backward);
    tcase_add_test(tests,
                   a_suspect_goes_to_the_longest_lived_and_is_convicted_only_after_all_have_tried);
    tcase_add_test(tests, a_worker_that_is_still_loading_is_waited_for_and_then_comes_first);
    tcase_add_test(tests, a_suspect_is_not_copied_from_its_eldest_unless_that_one_stalls);
    tcase_add_loop_test(tests, workers_that_die_with_or_without_it_never_convict_a_micro_batch, 0,
                        4);
    tcase_add_test(tests, an_evaluation_does_not_make_a_slow_link_seem_fast);
    tcase_add_test(tests, an_evaluation_does_not_make_a_worker_seem_quicker_than_its_equal);
    tcase_add_test(tests, workers_that_all_die_young_do_not_stop_the_job);
    tcase_add_test(tests, an_outage_that_takes_every_twin_is_not_blamed_on_the_data);
    tcase_add_test(tests, a_draining_worker_takes_no_new_work_but_completes_a_copied_set);
    tcase_add_test(tests, a_worker_that_failed_on_a_micro_batch_is_not_its_auditor);
    tcase_add_test(tests, a_hung_auditor_is_not_waited_for);
    tcase_add_test(tests, an_audited_sum_counts_when_a_second_worker_agrees);
    tcase_add_loop_test(tests, a_third_run_names_the_faulty_worker, 1, 3);
    tcase_add_test(tests, sums_that_differ_stop_the_job_if_no_third_worker_of_the_kind_is_there);
    tcase_add_test(tests, a_worker_that_joins_again_cannot_confirm_its_own_sum);
}
