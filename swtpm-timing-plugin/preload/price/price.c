/*
 * Turns work into time and energy:
 *
 *     charge = sum of (count x cost of the op) + the correction of the command, if it succeeded
 *
 * Nothing here reads a clock or the host's random numbers. A draw is a hash of
 * the seed, of what is drawn, and of how often that was drawn before. Each op
 * and each rule thus has a sequence of its own, and one more command in a run
 * does not change what the others are charged.
 */
#include "price/price.h"

#include <stdlib.h>
#include <string.h>

#include "common/draw.h"

/* Work this near to what was measured counts as measured; an assumed part this small is ignored. */
#define BASIS_TOLERANCE 0.05

/* A century: sums of deadlines stay far from overflow. */
#define MAX_CHARGE_MS 3.2e12

/* Bounds the loop over draws for a count that comes from a damaged trace. */
#define MAX_DRAWN_COUNT 1024

struct pricer {
    struct settings *settings;
    uint64_t op_draws[OP_COUNT];
    double pool_ms[OP_COUNT];      /* idle time that has gone into the next primes */
    double mean_pool_ms[OP_COUNT]; /* the same, had every search taken its mean time */
    bool has_pool;
    uint64_t rule_draws[];
};

/* Returns the `index`th ratio to the mean of a sequence. */
static double draw(const struct settings *settings, const struct spread *spread, uint64_t sequence,
                   uint64_t index)
{
    if (spread->count == 0 || settings->variance == VARIANCE_MEAN)
        return 1;
    if (settings->variance == VARIANCE_WORST)
        return spread->points[spread->count - 1].ratio;

    double probability = draw_uniform(sequence, index);
    const struct point *high = &spread->points[1];

    while (high->probability <= probability)
        high++;
    const struct point *low = high - 1;
    double along = (probability - low->probability) / (high->probability - low->probability);
    return low->ratio + along * (high->ratio - low->ratio);
}

/* Returns what `count` parts of an op cost, from the `first` on, in units of the op's mean. */
static double draw_parts(const struct settings *settings, int op, uint64_t first, unsigned count)
{
    const struct cost *cost = &settings->costs[op];
    uint64_t sequence = count ? draw_sequence(settings->seed, op_names[op], "") : 0;
    double sum = 0;

    for (unsigned i = 0; i < count; i++)
        sum += draw(settings, &cost->spread, sequence, first + i);
    return sum / cost->parts;
}

/* A primary key is a function of its template, and so is the time that it takes. */
static uint64_t next_index(uint64_t *draws, const struct work *work, unsigned count)
{
    if (work->template_id)
        return (uint64_t)work->template_id << 16;
    *draws += count;
    return *draws - count;
}

static double full_pool_ms(const struct pricer *pricer, int op)
{
    const struct cost *cost = &pricer->settings->costs[op];

    return cost->mean.ms *
           draw_parts(pricer->settings, op, pricer->op_draws[op], cost->pool_primes);
}

static double smaller(double a, double b)
{
    return a < b ? a : b;
}

/* Pays as much of a search as the idle time has covered, and returns the rest. */
static double take_from_pool(double *pool_ms, double ms)
{
    double ready_ms = smaller(*pool_ms, ms);

    *pool_ms -= ready_ms;
    return ms - ready_ms;
}

static double full_mean_pool_ms(const struct cost *cost)
{
    return cost->pool_primes ? cost->mean.ms * ((double)cost->pool_primes / cost->parts) : 0;
}

/* Returns what `price_op` would charge if nothing had ever been drawn. */
static double mean_ms_of_op(struct pricer *pricer, const struct work *work, int op)
{
    const struct cost *cost = &pricer->settings->costs[op];

    pricer->mean_pool_ms[op] = smaller(pricer->mean_pool_ms[op], full_mean_pool_ms(cost));
    return take_from_pool(&pricer->mean_pool_ms[op], work->counts[op] * cost->mean.ms);
}

static struct amount price_op(struct pricer *pricer, const struct work *work, int op)
{
    const struct cost *cost = &pricer->settings->costs[op];
    double units = work->counts[op];

    if (cost->pool_primes)
        pricer->pool_ms[op] = smaller(pricer->pool_ms[op], full_pool_ms(pricer, op));
    if (cost->spread.count && work->counts[op] <= MAX_DRAWN_COUNT) {
        unsigned parts = work->counts[op] * cost->parts;

        units =
            draw_parts(pricer->settings, op, next_index(&pricer->op_draws[op], work, parts), parts);
    }
    return (struct amount){take_from_pool(&pricer->pool_ms[op], units * cost->mean.ms),
                           units * cost->mean.mj};
}

/* Returns the command that does the same job as this one, and whose rules hold for it too. */
static const char *twin_of(const char *command)
{
    static const char *const twins[][2] = {
        {"TPM2_CreateLoaded", "TPM2_Create"},
        {"TPM2_EncryptDecrypt", "TPM2_EncryptDecrypt2"},
        {"TPM2_EncryptDecrypt2", "TPM2_EncryptDecrypt"},
    };

    for (size_t i = 0; i < sizeof twins / sizeof twins[0]; i++) {
        if (strcmp(twins[i][0], command) == 0)
            return twins[i][1];
    }
    return NULL;
}

/*
 * Finds the rule with the longest variant that fits: "rsa2048:oaep", then "rsa2048", then "".
 * Of two that are as long, the command's own comes before its twin's.
 */
static const struct rule *find_rule(const struct settings *settings, const struct work *work)
{
    const struct rule *best = NULL;
    const char *twin = twin_of(work->command);

    for (size_t i = 0; i < settings->rule_count; i++) {
        const struct rule *rule = &settings->rules[i];
        bool own = strcmp(rule->command, work->command) == 0;

        if (!own && !(twin && strcmp(rule->command, twin) == 0))
            continue;
        size_t length = strlen(rule->variant);
        if (strncmp(rule->variant, work->variant, length) != 0)
            continue;
        if (length && work->variant[length] && work->variant[length] != ':')
            continue;
        if (!best || length + own > strlen(best->variant))
            best = rule;
    }
    return best;
}

struct sum {
    struct amount steady; /* of the ops that do not vary: a rule's spread applies to these */
    struct amount drawn;
    double mean_ms;
    double steady_mean_ms;
    double drawn_mean_ms; /* of the ops that are drawn, less what a pool had ready */
    double assumed_ms;
};

static struct sum sum_ops(struct pricer *pricer, const struct plan *plan, int64_t idle_ns)
{
    const struct settings *settings = pricer->settings;
    const struct work *work = plan->work;
    struct sum sum = {0};

    for (int i = 0; i < plan->op_count; i++) {
        int op = plan->ops[i];
        const struct cost *cost = &settings->costs[op];

        /* The chip's idle time passes at the pace of its scaled clock. */
        if (cost->pool_primes && settings->scale > 0 && idle_ns > 0) {
            double idle_ms = (double)idle_ns / 1e6 / settings->scale;

            pricer->pool_ms[op] += idle_ms;
            pricer->mean_pool_ms[op] += idle_ms;
        }
        if (!work->counts[op])
            continue;
        struct amount amount = price_op(pricer, work, op);
        struct amount *part = cost->spread.count ? &sum.drawn : &sum.steady;
        part->ms += amount.ms;
        part->mj += amount.mj;
        sum.mean_ms += work->counts[op] * cost->mean.ms;
        if (cost->spread.count)
            sum.drawn_mean_ms += mean_ms_of_op(pricer, work, op);
        if (cost->basis == BASIS_ASSUMED)
            sum.assumed_ms += amount.ms;
    }
    sum.steady_mean_ms = sum.steady.ms;
    return sum;
}

static double not_negative(double value)
{
    return value > 0 ? value : 0;
}

static double magnitude(double value)
{
    return value < 0 ? -value : value;
}

/* Adds the rule's correction. Returns whether the work is the same as was measured. */
static bool apply_rule(struct pricer *pricer, const struct plan *plan, struct sum *sum)
{
    const struct rule *rule = plan->rule;
    const struct work *work = plan->work;
    double in_bytes = work->counts[OP_IN_BYTE];
    double add_ms = rule->correction.ms + rule->per_in_byte.ms * in_bytes;
    double add_mj = rule->correction.mj + rule->per_in_byte.mj * in_bytes;
    uint64_t index = next_index(&pricer->rule_draws[rule - pricer->settings->rules], work, 1);
    double ratio = draw(pricer->settings, &rule->spread, plan->rule_sequence, index);

    sum->steady_mean_ms = not_negative(sum->steady.ms + add_ms);
    sum->steady.ms = sum->steady_mean_ms * ratio;
    sum->steady.mj = not_negative(sum->steady.mj + add_mj) * ratio;
    return plan->is_rules_own &&
           magnitude(sum->mean_ms - rule->work_ms) <= BASIS_TOLERANCE * (sum->mean_ms + add_ms);
}

static int64_t scaled_ns(const struct settings *settings, double ms)
{
    return (int64_t)(smaller(ms * settings->scale, MAX_CHARGE_MS) * 1e6 +
                     0.5); /* NOLINT: ms >= 0 */
}

void pricer_plan(const struct pricer *pricer, const struct work *work, struct plan *plan)
{
    const struct settings *settings = pricer->settings;
    const struct rule *rule = work->rc == 0 ? find_rule(settings, work) : NULL;

    *plan = (struct plan){.work = work, .rule = rule};
    if (rule) {
        plan->is_rules_own =
            strcmp(rule->command, work->command) == 0 && strcmp(rule->variant, work->variant) == 0;
        plan->rule_sequence = draw_sequence(settings->seed, rule->command, rule->variant);
    }
    for (int op = 0, bound = pricer->has_pool ? OP_COUNT : work_op_bound(work); op < bound; op++) {
        if (work->counts[op] || settings->costs[op].pool_primes)
            plan->ops[plan->op_count++] = (uint8_t)op;
    }
}

struct charge pricer_charge(struct pricer *pricer, const struct work *work)
{
    struct plan plan;

    pricer_plan(pricer, work, &plan);
    return pricer_charge_planned(pricer, &plan, work->idle_ns);
}

struct charge pricer_charge_planned(struct pricer *pricer, const struct plan *plan, int64_t idle_ns)
{
    const struct settings *settings = pricer->settings;
    const struct rule *rule = plan->rule;
    struct sum sum = sum_ops(pricer, plan, idle_ns);
    bool as_stated = rule && apply_rule(pricer, plan, &sum);
    double ms = sum.steady.ms + sum.drawn.ms;
    enum basis basis = sum.assumed_ms > BASIS_TOLERANCE * ms ? BASIS_ASSUMED : BASIS_DERIVED;

    if (rule && rule->basis == BASIS_ASSUMED) {
        basis = BASIS_ASSUMED;
        sum.assumed_ms = ms;
    } else if (as_stated && (rule->basis == BASIS_MEASURED || basis == BASIS_DERIVED)) {
        basis = rule->basis;
        sum.assumed_ms = 0;
    }
    return (struct charge){
        .ns = scaled_ns(settings, ms),
        .assumed_ns = scaled_ns(settings, smaller(sum.assumed_ms, ms)),
        .mean_ns = scaled_ns(settings, sum.steady_mean_ms + sum.drawn_mean_ms),
        .inflated_ns = scaled_ns(settings, settings->inflated_ms),
        .mj = sum.steady.mj + sum.drawn.mj,
        .basis = basis,
    };
}

struct pricer *pricer_new(const char *compiled, size_t *bad_line)
{
    struct settings *settings = settings_parse(compiled, bad_line);
    struct pricer *pricer = NULL;

    if (settings)
        pricer = calloc(1, sizeof *pricer + settings->rule_count * sizeof pricer->rule_draws[0]);
    if (!pricer) {
        settings_free(settings);
        return NULL;
    }
    pricer->settings = settings;
    for (int op = 0; op < OP_COUNT; op++) {
        pricer->has_pool |= settings->costs[op].pool_primes > 0;
        pricer->pool_ms[op] = full_pool_ms(pricer, op);
        pricer->mean_pool_ms[op] = full_mean_pool_ms(&settings->costs[op]);
    }
    return pricer;
}

void pricer_free(struct pricer *pricer)
{
    if (pricer)
        settings_free(pricer->settings);
    free(pricer);
}

const struct settings *pricer_settings(const struct pricer *pricer)
{
    return pricer->settings;
}
