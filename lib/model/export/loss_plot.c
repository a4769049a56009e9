#include "model/export/loss_plot.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"

/* In pixels. The margins hold the legend and the axes' labels. */
enum { WIDTH = 720, HEIGHT = 360, LEFT = 68, RIGHT = WIDTH - 28, TOP = 40, BOTTOM = HEIGHT - 48 };
/* A job records fewer points, and far lower losses, but its record may have been edited. */
enum { MAX_POINTS = 512 };
#define MAX_LOSS 1e30

typedef struct {
    double step, loss;
} point;

typedef struct {
    const char *name, *color;
    bool has_dots;
    point points[MAX_POINTS];
    size_t count;
} curve;

/* It runs from `low` to `high`, with a tick at each multiple of `spacing`. */
typedef struct {
    double low, high, spacing;
} axis;

static int compare_steps(const void *a, const void *b)
{
    double left = ((const point *)a)->step, right = ((const point *)b)->step;
    return (left > right) - (left < right);
}

static void read_points(curve *c, const json_t *losses)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)losses, key, value) {
        long step = strtol(key, NULL, 10);
        double loss = json_number_value(value);
        if (json_is_number(value) && step >= 0 && fabs(loss) < MAX_LOSS && c->count < MAX_POINTS)
            c->points[c->count++] = (point){(double)step, loss};
    }
    qsort(c->points, c->count, sizeof *c->points, compare_steps);
}

/* 1, 2 or 5 times a power of ten, so that the span has three to seven ticks. */
static double tick_spacing(double span)
{
    double least = span / 7, power = pow(10, floor(log10(least)));
    if (least <= 2 * power)
        return 2 * power;
    return least <= 5 * power ? 5 * power : 10 * power;
}

static void fit_axes(axis *x, axis *y, const curve *curves, size_t curve_count)
{
    double last_step = 1, lowest = INFINITY, highest = -INFINITY;
    for (const curve *c = curves; c < curves + curve_count; c++) {
        for (const point *p = c->points; p < c->points + c->count; p++) {
            last_step = fmax(last_step, p->step);
            lowest = fmin(lowest, p->loss);
            highest = fmax(highest, p->loss);
        }
    }
    *x = (axis){0, last_step, fmax(tick_spacing(last_step), 1)};
    /* A flat curve needs a span too. */
    double spacing = tick_spacing(fmax(highest - lowest, fmax(fabs(highest), 1) / 1000));
    *y = (axis){floor(lowest / spacing) * spacing, (floor(highest / spacing) + 1) * spacing,
                spacing};
}

static double pixel_of(double value, axis a, int low_pixel, int high_pixel)
{
    return low_pixel + (value - a.low) / (a.high - a.low) * (high_pixel - low_pixel);
}

static int tick_count(axis a)
{
    return (int)((a.high - a.low) / a.spacing + 1e-6) + 1;
}

static void draw_axes(nb_buffer *svg, axis x, axis y)
{
    for (int i = 0; i < tick_count(y); i++) {
        double loss = y.low + i * y.spacing, at = pixel_of(loss, y, BOTTOM, TOP);
        nb_buffer_printf(svg,
                         "<path d='M%d %.1fH%d' stroke='#e2e2e2'/>"
                         "<text x='%d' y='%.1f' text-anchor='end'>%g</text>\n",
                         LEFT, at, RIGHT, LEFT - 8, at + 4, loss);
    }
    for (int i = 0; i < tick_count(x); i++) {
        double step = i * x.spacing, at = pixel_of(step, x, LEFT, RIGHT);
        nb_buffer_printf(svg,
                         "<path d='M%.1f %dv5' stroke='#888'/>"
                         "<text x='%.1f' y='%d' text-anchor='middle'>%.0f</text>\n",
                         at, BOTTOM, at, BOTTOM + 20, step);
    }
    nb_buffer_printf(svg,
                     "<path d='M%d %dV%dH%d' fill='none' stroke='#888'/>\n"
                     "<text x='%d' y='%d' text-anchor='end'>loss</text>\n"
                     "<text x='%d' y='%d' text-anchor='middle'>step</text>\n",
                     LEFT, TOP, BOTTOM, RIGHT, LEFT - 8, TOP - 18, (LEFT + RIGHT) / 2, HEIGHT - 9);
}

static void draw_curve(nb_buffer *svg, const curve *c, axis x, axis y, int legend_pixel)
{
    nb_buffer_printf(svg,
                     "<path d='M%d %dh24' stroke='%s' stroke-width='3'/>"
                     "<text x='%d' y='%d'>%s</text>\n",
                     legend_pixel, TOP - 22, c->color, legend_pixel + 30, TOP - 18, c->name);
    nb_buffer_printf(svg, "<polyline fill='none' stroke='%s' stroke-width='1.5' points='",
                     c->color);
    for (const point *p = c->points; p < c->points + c->count; p++)
        nb_buffer_printf(svg, " %.1f,%.1f", pixel_of(p->step, x, LEFT, RIGHT),
                         pixel_of(p->loss, y, BOTTOM, TOP));
    nb_buffer_printf(svg, "' stroke-linejoin='round'/>\n");
    if (!c->has_dots && c->count > 1)
        return;
    for (const point *p = c->points; p < c->points + c->count; p++)
        nb_buffer_printf(svg, "<circle cx='%.1f' cy='%.1f' r='3' fill='%s'/>\n",
                         pixel_of(p->step, x, LEFT, RIGHT), pixel_of(p->loss, y, BOTTOM, TOP),
                         c->color);
}

bool nb_loss_plot_draw(nb_buffer *svg, const json_t *training, const json_t *held_out)
{
    curve curves[] = {{.name = "training", .color = "#2a6fb5"},
                      {.name = "held out", .color = "#d9640d", .has_dots = true}};
    read_points(&curves[0], training);
    read_points(&curves[1], held_out);
    if (curves[0].count == 0)
        return false;
    axis x, y;
    fit_axes(&x, &y, curves, NB_COUNT(curves));

    /* It has its own white ground, since the page may be dark. */
    nb_buffer_printf(svg,
                     "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' "
                     "viewBox='0 0 %d %d' font-family='sans-serif' font-size='13' fill='#333'>\n"
                     "<rect width='100%%' height='100%%' fill='white'/>\n",
                     WIDTH, HEIGHT, WIDTH, HEIGHT);
    draw_axes(svg, x, y);
    for (int i = 0; i < (int)NB_COUNT(curves); i++)
        if (curves[i].count > 0)
            draw_curve(svg, &curves[i], x, y, LEFT + 24 + 110 * i);
    nb_buffer_printf(svg, "</svg>\n");
    return true;
}
