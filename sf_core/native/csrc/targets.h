/* Advantages and value targets, as in learning/targets.py. */

/* Write the values of the samples from `first` to `end` to `out`, each at its own index or else at its `places`. */
static void evaluate(const Network *network, const Rows *obs, int64_t first, int64_t end, float *out,
                     const int64_t *places) {
    for (int64_t samples[TILE]; first < end; first += TILE) {
        int64_t count = tile_size(end - first);
        for (int64_t s = 0; s < count; s++) samples[s] = first + s;
        forward(network, network->value_layers, obs, samples, count);
        for (int64_t s = 0; s < count; s++)
            out[places ? places[first + s] : first + s] = network->features[network->value][s];
    }
}

static void compute_targets(const Learner *learner, int is_first) {
    const Trajectories *rows = &learner->rows;
    const Settings settings = learner->model.settings;
    const Normalizer *normalizer = &learner->returns_normalizer;
    int64_t width = rows->width, samples = rows->steps * width;

    memcpy(learner->values, rows->values, samples * sizeof(float));
    evaluate(&learner->model.network, rows->obs, settings.recompute_values ? 0 : samples, samples + width,
             learner->values, NULL);
    memcpy(learner->next_values, learner->values + width, samples * sizeof(float));
    evaluate(&learner->model.network, learner->final_obs, 0, learner->final_count, learner->next_values,
             learner->final_samples);

    for (int64_t i = samples - 1; i >= 0; i--) {
        int ended = rows->terminated[i] || rows->truncated[i];
        int bootstraps = !(settings.value_bootstrap ? rows->terminated[i] : ended);
        int continues = !ended && i + width < samples && rows->valid[i + width];
        float reward = settings.reward_sign ? (rows->rewards[i] > 0) - (rows->rewards[i] < 0) : rows->rewards[i];
        float value = denormalized(normalizer, learner->values[i]);
        float advantage = clamp(reward * settings.reward_scale, -settings.reward_clip, settings.reward_clip) - value;
        if (learner->bonuses) advantage += learner->bonuses[i];
        if (bootstraps) advantage += settings.gamma * denormalized(normalizer, learner->next_values[i]);
        if (continues) advantage += settings.gamma * settings.gae_lambda * learner->advantages[i + width];
        learner->advantages[i] = advantage;
        learner->returns[i] = value + (rows->valid[i] ? advantage : 0);
    }
    Rows returns = {(char *)learner->returns, sizeof(float), 1, 0};
    if (is_first) update_normalizer(normalizer, returns, rows->valid, samples, learner->sums);
    normalize(normalizer, 0, learner->returns, samples);
}
