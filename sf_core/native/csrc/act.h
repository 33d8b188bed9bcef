/* Choosing actions, as sampling/inference.py does. */

static void act_on_tile(const Network *network, const Trajectories *rows, const int64_t *samples, int64_t count,
                        uint64_t *random) {
    forward(network, network->layer_count, rows->obs, samples, count);
    for (int64_t s = 0; s < count; s++) rows->values[samples[s]] = network->features[network->value][s];

    Feature *allowed = rows->mask.data ? network->mask : NULL, action;
    if (allowed) gather(allowed, rows->mask, samples, count);
    int64_t column = 0, parameter = 0;
    for (const Part *part = network->parts; part < network->parts + network->part_count; part++) {
        Feature *outputs = network->features + part->first, *log_stddevs = network->features + part->log_stddevs;
        for (int64_t k = 0; k < part->size; k++)
            scatter(rows->action_parameters, parameter++, outputs[k], samples, count);
        if (part->continuous) {
            for (int64_t k = 0; k < part->size; k++) {
                scatter(rows->action_parameters, parameter++, log_stddevs[k], samples, count);
                sample_gaussian(action, outputs[k], log_stddevs[k], count, random);
                scatter(rows->actions, column++, action, samples, count);
            }
        } else {
            log_softmax(outputs, allowed, part->size, count);
            sample_choice(action, outputs, part->size, count, random);
            scatter(rows->actions, column++, action, samples, count);
            if (allowed) allowed += part->size;
        }
    }
}

/* Act at one step for the trajectories that are `chosen`, or for all if that is null. */
void EXPORTED(act)(const Network *network, const Trajectories *rows, int64_t step, const uint8_t *chosen,
                   int64_t version, uint64_t *random) {
    int64_t samples[TILE], count = 0;
    for (int64_t column = 0; column < rows->width; column++) {
        if (!chosen || chosen[column]) rows->policy_versions[samples[count++] = step * rows->width + column] = version;
        if (count == TILE || (count && column == rows->width - 1)) {
            act_on_tile(network, rows, samples, count, random);
            count = 0;
        }
    }
}
