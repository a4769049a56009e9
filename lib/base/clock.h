/* Time that never jumps, counted from an arbitrary start. */
#pragma once

#include <pthread.h>
#include <stdint.h>

double nb_now_seconds(void);
int64_t nb_now_ms(void);
void nb_sleep_ms(int64_t duration_ms);

/* Like pthread_cond_wait, but returns after duration_ms at the latest. */
void nb_wait_ms(pthread_cond_t *condition, pthread_mutex_t *held, int64_t duration_ms);
