/*
 * Adds charges up, for swtpm_timing/pricing/totals.py, which mirrors these structures. The plugin
 * has no use for it. Every sum is made in the trace's order, so it does not depend on the batches.
 */
#include <stdio.h>
#include <stdlib.h>

#include "common/export.h"
#include "price/price.h"

/* The least and the most that a real time is of the mean charge. */
struct ends {
    double low;
    double high;
};

/* What a line of a trace says of its charge. */
struct line {
    double charged_ms;
    double assumed_ms;
    double mean_ms;
    double inflated_ms;
    double charged_mj;
    enum basis basis;
};

/* Commands that did the same work. */
struct group {
    struct ends widths[BASIS_COUNT];
    size_t row;
    double mean_ms; /* negative if it is the charge */
    double inflated_ms;
    enum basis basis;
};

/* All commands of one name. */
struct row {
    double charged_ms;
    double max_ms;
    double delivered_ms;
    double charged_mj;
    struct ends range_ms;
    enum basis basis;
};

struct batch {
    size_t count;
    const uint32_t *group_of;
    const double *delivered_ms;
    size_t group_count;
    const struct group *groups;
};

static double smaller(double a, double b)
{
    return b < a ? b : a;
}

static double larger(double a, double b)
{
    return b > a ? b : a;
}

/* The range of one command holds its charge too. docs/accuracy.md has the method. */
EXPORT struct ends swtpm_timing_range(const struct ends *widths, const struct line *line)
{
    struct ends ends = widths[line->basis == BASIS_MEASURED ? BASIS_MEASURED : BASIS_DERIVED];

    if (line->assumed_ms != 0 && line->charged_ms != 0) {
        double share = smaller(line->assumed_ms / line->charged_ms, 1);

        ends.low += share * (widths[BASIS_ASSUMED].low - ends.low);
        ends.high += share * (widths[BASIS_ASSUMED].high - ends.high);
    }
    return (struct ends){
        smaller(larger(line->mean_ms - line->inflated_ms, 0) * ends.low, line->charged_ms),
        larger(line->mean_ms * ends.high, line->charged_ms),
    };
}

static void add(struct row *rows, double *basis_ms, const struct group *group,
                const struct line *line, double delivered_ms)
{
    struct row *row = &rows[group->row];
    struct ends range_ms = swtpm_timing_range(group->widths, line);

    row->charged_ms += line->charged_ms;
    row->max_ms = larger(row->max_ms, line->charged_ms);
    row->delivered_ms += delivered_ms;
    row->charged_mj += line->charged_mj;
    row->range_ms.low += range_ms.low;
    row->range_ms.high += range_ms.high;
    row->basis = line->basis > row->basis ? line->basis : row->basis;
    basis_ms[line->basis == BASIS_MEASURED ? BASIS_MEASURED : BASIS_DERIVED] +=
        line->charged_ms - line->assumed_ms;
    basis_ms[BASIS_ASSUMED] += line->assumed_ms;
}

EXPORT void swtpm_timing_add_recorded(struct row *rows, double *basis_ms, const struct batch *batch,
                                      const double *charged_ms, const double *assumed_ms,
                                      const double *charged_mj)
{
    for (size_t i = 0; i < batch->count; i++) {
        const struct group *group = &batch->groups[batch->group_of[i]];
        struct line line = {
            .charged_ms = charged_ms[i],
            .assumed_ms = assumed_ms[i],
            .mean_ms = group->mean_ms < 0 ? charged_ms[i] : group->mean_ms,
            .inflated_ms = group->inflated_ms,
            .charged_mj = charged_mj[i],
            .basis = group->basis,
        };

        add(rows, basis_ms, group, &line, batch->delivered_ms[i]);
    }
}

/* As a trace would have it. */
static double to_six_decimals(double value)
{
    char text[64];

    return snprintf(text, sizeof text, "%.6f", value) < (int)sizeof text ? strtod(text, NULL)
                                                                         : value;
}

/* `works` has one for each group. Returns false for want of memory. */
EXPORT bool swtpm_timing_add_repriced(struct row *rows, double *basis_ms, const struct batch *batch,
                                      struct pricer *pricer, const struct work *works,
                                      const int64_t *idle_ns)
{
    struct plan *plans = calloc(batch->group_count, sizeof *plans);
    bool has_energy = pricer_settings(pricer)->has_energy;

    if (!plans)
        return false;
    for (size_t i = 0; i < batch->group_count; i++)
        pricer_plan(pricer, &works[i], &plans[i]);
    for (size_t i = 0; i < batch->count; i++) {
        uint32_t group = batch->group_of[i];
        struct charge charge = pricer_charge_planned(pricer, &plans[group], idle_ns[i]);
        struct line line = {
            .charged_ms = (double)charge.ns / 1e6,
            .assumed_ms = (double)charge.assumed_ns / 1e6,
            .mean_ms = (double)charge.mean_ns / 1e6,
            .inflated_ms = (double)charge.inflated_ns / 1e6,
            .charged_mj = has_energy ? to_six_decimals(charge.mj) : 0,
            .basis = charge.basis,
        };

        add(rows, basis_ms, &batch->groups[group], &line, batch->delivered_ms[i]);
    }
    free(plans);
    return true;
}
