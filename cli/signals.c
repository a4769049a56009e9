#include "cli/signals.h"

#include <pthread.h>
#include <signal.h>

#include "base/log.h"

static nb_signal_handler *installed_handler;
static sigset_t handled;

static void *await_signals(void *unused)
{
    int number = 0;
    while (sigwait(&handled, &number) != 0 || installed_handler(number))
        continue;
    nb_progress_clear();
    nb_log("stopped by %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &handled, NULL);
    raise(number);
    return unused;
}

void nb_handle_signals(nb_signal_handler *handler)
{
    installed_handler = handler;
    sigemptyset(&handled);
    sigaddset(&handled, SIGINT);
    sigaddset(&handled, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &handled, NULL);
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, await_signals, NULL);
    NB_ASSERT(!failure);
    pthread_detach(thread);
}
