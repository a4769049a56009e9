/* The parts that views of a job are made of. Each adds whole lines, and needs a printable status.
 */
#pragma once

#include "cli/view/page.h"
#include "rpc/messages/protocol.h"

/* The model, the state and the figures; then what the server is doing, or what is wrong. */
void nb_view_summary(nb_page *page, const Nibble__V1__Status *status, bool with_bar);
/* The state and the figures alone. */
void nb_view_one_line(nb_page *page, const Nibble__V1__Status *status);
/* A table of at most `line_limit` lines, at least 3, with the columns that fit. */
void nb_view_workers(nb_page *page, const Nibble__V1__Status *status, int line_limit);
/* Likewise, of a server's jobs. */
void nb_view_jobs(nb_page *page, const Nibble__V1__Status *status, int line_limit);
/* The loss curve in `line_count` lines, at least 3. Nothing without two points or enough room. */
void nb_view_curve(nb_page *page, const Nibble__V1__Status *status, int line_count);
void nb_view_event(nb_page *page, const Nibble__V1__Event *event);

/* Bounds a share that a peer has sent, whatever number it is, to 0 to 1. */
double nb_view_share(double share);
