/* SIGINT and SIGTERM, handled on a thread of their own, where anything may be called. */
#pragma once

#include <stdbool.h>

/* Returns true if the process is to go on. Otherwise it dies of the signal, as a shell expects. */
typedef bool nb_signal_handler(int number);

/* Call it once, before any other thread is started: threads inherit the blocked signals. */
void nb_handle_signals(nb_signal_handler *handler);
