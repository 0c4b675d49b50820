#include "price/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_LINE "swtpm-timing-table 1"
#define MAX_MAGNITUDE 1e18
#define MAX_POINTS 1024
#define MAX_PARTS 2
#define MAX_POOL_PRIMES 1024
#define MAX_WAIT_NS UINT64_C(1000000000000000)

const char *const basis_names[BASIS_COUNT] = {"measured", "derived", "assumed"};
const char *const tpm_version_names[TPM_VERSION_COUNT] = {"either", "1.2", "2.0"};

static const char *const variance_names[VARIANCE_COUNT] = {"sampled", "mean", "worst"};
static const char *const mode_names[] = {"account", "delay"};

/* The words of one line. After an error `ok` stays false, so that one check covers the line. */
struct line {
    char *rest;
    bool ok;
};

static const char *word(struct line *line)
{
    const char *text = strsep(&line->rest, " ");

    if (text && *text)
        return text;
    line->ok = false;
    return "";
}

static double number(struct line *line, double least, double most)
{
    char *end = NULL;
    double value = strtod(word(line), &end);

    if (!*end && value >= least && value <= most)
        return value;
    line->ok = false;
    return least;
}

static uint64_t whole(struct line *line, uint64_t least, uint64_t most)
{
    char *end = NULL;

    errno = 0;
    uint64_t value = strtoull(word(line), &end, 10);
    if (!*end && !errno && value >= least && value <= most)
        return value;
    line->ok = false;
    return least;
}

static int choice(struct line *line, const char *const *names, int count)
{
    const char *text = word(line);

    for (int i = 0; i < count; i++) {
        if (strcmp(text, names[i]) == 0)
            return i;
    }
    line->ok = false;
    return 0;
}

static struct amount amount(struct line *line, double least)
{
    struct amount value;

    value.ms = number(line, least, MAX_MAGNITUDE);
    value.mj = number(line, least, MAX_MAGNITUDE);
    return value;
}

static void parse_spread(struct line *line, struct spread *spread)
{
    size_t count = whole(line, 0, MAX_POINTS);
    struct point last = {0, 0};

    if (count == 0)
        return;
    spread->points = calloc(count, sizeof *spread->points);
    if (!spread->points) {
        line->ok = false;
        return;
    }
    spread->count = count;
    for (size_t i = 0; i < count; i++) {
        last.probability = number(line, last.probability, i == 0 ? 0 : 1);
        last.ratio = number(line, last.ratio, MAX_MAGNITUDE);
        spread->points[i] = last;
    }
    if (last.probability < 1)
        line->ok = false;
}

static void parse_options(struct line *line, struct settings *settings)
{
    settings->tpm_version = choice(line, tpm_version_names, TPM_VERSION_COUNT);
    settings->seed = whole(line, 0, UINT64_MAX);
    settings->scale = number(line, 0, MAX_MAGNITUDE);
    settings->delay = choice(line, mode_names, 2);
    settings->variance = choice(line, variance_names, VARIANCE_COUNT);
    settings->has_energy = whole(line, 0, 1);
    settings->bus_ns = (int64_t)whole(line, 0, MAX_WAIT_NS);
    settings->trace_limit = whole(line, 0, UINT64_MAX);
    settings->header = line->rest;
    if (!line->rest || strlen(line->rest) > MAX_HEADER_BYTES)
        line->ok = false;
    line->rest = NULL;
}

static void parse_cost(struct line *line, struct settings *settings)
{
    int op = op_by_name(word(line));

    if (op < 0 || settings->costs[op].parts) {
        line->ok = false;
        return;
    }
    struct cost *cost = &settings->costs[op];
    cost->basis = choice(line, basis_names, BASIS_COUNT);
    cost->mean = amount(line, 0);
    cost->parts = (unsigned)whole(line, 1, MAX_PARTS);
    cost->pool_primes = (unsigned)whole(line, 0, MAX_POOL_PRIMES);
    parse_spread(line, &cost->spread);
}

static void parse_rule(struct line *line, struct settings *settings)
{
    struct rule *rules = reallocarray(settings->rules, settings->rule_count + 1, sizeof *rules);

    if (!rules) {
        line->ok = false;
        return;
    }
    settings->rules = rules;
    struct rule *rule = &rules[settings->rule_count++];
    *rule = (struct rule){0};
    rule->command = word(line);
    rule->variant = word(line);
    if (strcmp(rule->variant, "-") == 0)
        rule->variant = "";
    rule->basis = choice(line, basis_names, BASIS_COUNT);
    rule->correction = amount(line, -MAX_MAGNITUDE);
    rule->per_in_byte = amount(line, 0);
    rule->work_ms = number(line, 0, MAX_MAGNITUDE);
    parse_spread(line, &rule->spread);
}

static void parse_fault(struct line *line, struct settings *settings)
{
    if (settings->fault_count == MAX_FAULTS) {
        line->ok = false;
        return;
    }
    struct fault *fault = &settings->faults[settings->fault_count++];
    fault->command = word(line);
    fault->stall_ns = (int64_t)whole(line, 0, MAX_WAIT_NS);
    fault->answer.name = word(line);
    fault->answer.codes[0] = (uint32_t)whole(line, 0, UINT32_MAX);
    fault->answer.codes[1] = (uint32_t)whole(line, 0, UINT32_MAX);
    fault->nth = whole(line, 0, UINT64_MAX);
    fault->probability = number(line, 0, 1);
    fault->pcrs = (uint32_t)whole(line, 0, UINT32_MAX);
    fault->for_ns = (int64_t)whole(line, 0, MAX_WAIT_NS);
    fault->until_reset = whole(line, 0, 1);
}

static void parse_timeout(struct line *line, struct settings *settings)
{
    if (settings->timeout_count == MAX_TIMEOUTS) {
        line->ok = false;
        return;
    }
    struct timeout *timeout = &settings->timeouts[settings->timeout_count++];
    timeout->command = word(line);
    timeout->ns = (int64_t)whole(line, 0, MAX_WAIT_NS);
}

static void parse_exceeds_ram(struct line *line, struct settings *settings)
{
    int op = op_by_name(word(line));

    if (op < 0)
        line->ok = false;
    else
        settings->costs[op].exceeds_ram = true;
}

static void parse_list(struct line *line, struct persona *persona)
{
    static const char *const meanings[] = {"lacks", "only"};
    struct list *list = &persona->lists[choice(line, kind_names, KIND_COUNT)];

    persona->is_on = true;
    list->only = choice(line, meanings, 2);
    list->count = whole(line, 0, MAX_LISTED);
    for (size_t i = 0; i < list->count; i++)
        list->ids[i] = (uint32_t)whole(line, 0, UINT32_MAX);
}

static void parse_property(struct line *line, struct persona *persona, bool is_limit)
{
    if (persona->property_count == MAX_PROPERTIES) {
        line->ok = false;
        return;
    }
    struct property *property = &persona->properties[persona->property_count++];
    persona->is_on = true;
    property->id = (uint32_t)whole(line, 0, UINT32_MAX);
    property->value = (uint32_t)whole(line, 0, UINT32_MAX);
    property->is_limit = is_limit;
}

static bool parse_line(char *text, struct settings *settings)
{
    struct line line = {text, true};
    const char *kind = word(&line);

    if (strcmp(kind, "options") == 0)
        parse_options(&line, settings);
    else if (strcmp(kind, "cost") == 0)
        parse_cost(&line, settings);
    else if (strcmp(kind, "rule") == 0)
        parse_rule(&line, settings);
    else if (strcmp(kind, "fault") == 0)
        parse_fault(&line, settings);
    else if (strcmp(kind, "timeout") == 0)
        parse_timeout(&line, settings);
    else if (strcmp(kind, "unfit") == 0)
        parse_exceeds_ram(&line, settings);
    else if (strcmp(kind, "inflated") == 0)
        settings->inflated_ms = number(&line, 0, MAX_MAGNITUDE);
    else if (strcmp(kind, "list") == 0)
        parse_list(&line, &settings->persona);
    else if (strcmp(kind, "identity") == 0 || strcmp(kind, "limit") == 0)
        parse_property(&line, &settings->persona, strcmp(kind, "limit") == 0);
    else
        return false;
    return line.ok && !line.rest;
}

/* An op without a cost would silently be free. */
static bool is_complete(const struct settings *settings)
{
    for (int op = 0; op < OP_COUNT; op++) {
        if (!settings->costs[op].parts)
            return false;
    }
    return settings->header != NULL;
}

static bool parse_lines(struct settings *settings, size_t *line_number)
{
    char *rest = settings->text;

    if (strcmp(strsep(&rest, "\n"), FIRST_LINE) != 0)
        return false;
    while (rest) {
        char *text = strsep(&rest, "\n");

        ++*line_number;
        if (strcmp(text, "end") == 0)
            return is_complete(settings);
        if (!parse_line(text, settings))
            return false;
    }
    return false;
}

struct settings *settings_parse(const char *text, size_t *bad_line)
{
    struct settings *settings = calloc(1, sizeof *settings);

    *bad_line = 1;
    if (!settings)
        return NULL;
    settings->text = strdup(text);
    if (settings->text && parse_lines(settings, bad_line))
        return settings;
    settings_free(settings);
    return NULL;
}

void settings_free(struct settings *settings)
{
    if (!settings)
        return;
    for (int op = 0; op < OP_COUNT; op++)
        free(settings->costs[op].spread.points);
    for (size_t i = 0; i < settings->rule_count; i++)
        free(settings->rules[i].spread.points);
    free(settings->rules);
    free(settings->text);
    free(settings);
}

bool settings_fit(const struct settings *settings, enum tpm_version tpm_version)
{
    return settings->tpm_version == TPM_EITHER || settings->tpm_version == tpm_version;
}
