/* What Python passes in. structs.py repeats these field by field, and checks every array before it points to it. */

#include <stdint.h>

/* Samples go through the network a tile at a time, which keeps their activations in the cache. A tile is stored as
   [features][TILE], so the lanes of a vector are samples, and PyTorch's weights need no padding or repacking. */
#define TILE 64
typedef float Feature[TILE];

enum { IDENTITY, RELU, ELU, TANH, NORMALIZED_RELU };
enum { LOSS, POLICY_LOSS, VALUE_LOSS, EXPLORATION_LOSS, KL_LOSS, ENTROPY, VALUE, VALUE_DELTA, KL_DIVERGENCE,
       RATIO_MEAN, FRACTION_CLIPPED, GRAD_NORM, STATISTICS };

/* An array of [samples, width], of floats or else bytes. `stride` is in bytes. */
typedef struct {
    char *data;
    int64_t stride, width, is_bytes;
} Rows;

/* models/normalizers.py */
typedef struct {
    double *running_mean, *running_var, *count;
    float *scale, *shift;
    int64_t running;
    double offset, divisor;
} Normalizer;

/* A linear layer and its activation. It reads `inputs` features from `input` on, and writes `outputs` from `output` on.
   `gradient` is where its weight's gradient, and then its bias's, begins in the whole gradient.
   With NORMALIZED_RELU it is only RMS normalisation and ReLU: it has no weight, and `bias` is each feature's gain. */
typedef struct {
    const float *weight, *bias;
    int64_t input, inputs, output, outputs, activation, gradient;
} Layer;

/* One part of an action. Its logits or means are the features from `first` on, and likewise for `log_stddevs`. */
typedef struct {
    int64_t size, continuous, first, log_stddevs;
} Part;

typedef struct {
    Normalizer *normalizers; /* one for each field of the observation. The fields are the first `observed` features */
    Layer *layers;           /* in the order that they run. The value needs only the first `value_layers` */
    Part *parts;
    Feature *features, *actions, *mask; /* the tile that is being worked on */
    int64_t field_count, layer_count, part_count, feature_count, observed, value_layers, value;
} Network;

/* sampling/rollout_buffers.py, with step t of trajectory n as sample t * width + n. There may be no mask. */
typedef struct {
    Rows *obs;
    Rows mask, actions, action_parameters;
    float *values, *rewards;
    int64_t *policy_versions;
    uint8_t *terminated, *truncated, *valid;
    int64_t steps, width;
} Trajectories;

/* A parameter tensor, Adam's state for it, and where its gradient begins. */
typedef struct {
    float *values, *exp_avg, *exp_avg_sq, *step;
    int64_t size, gradient;
} Parameter;

/* The flags of the same names. */
typedef struct {
    double gamma, gae_lambda, reward_sign, reward_scale, reward_clip, value_bootstrap, advantage_floor;
    double ppo_clip_ratio, ppo_clip_value, value_loss_coeff, exploration_loss_coeff, kl_loss_coeff;
    double learning_rate, lr_schedule_kl_threshold, lr_adaptive_min, lr_adaptive_max;
    double adam_beta1, adam_beta2, adam_eps, max_grad_norm, recompute_values;
} Settings;

/* A network with its optimiser, and the working memory of its backward pass. */
typedef struct {
    Network network;
    Settings settings;
    Parameter *parameters;
    float *gradient, *transposed;
    Feature *feature_gradients;
    int64_t parameter_count, gradient_size;
} Trainable;

typedef struct {
    Trainable model;
    Normalizer returns_normalizer;
    Trajectories rows;
    Rows *final_obs; /* of the episodes that were truncated, at `final_samples` */
    int64_t *final_samples;
    float *bonuses; /* the intrinsic reward of each sample, or null */
    /* Working memory. The first four have an element for each sample, and `values` has a last step too. */
    float *values, *next_values, *advantages, *returns;
    Feature *old_parameters;
    double *sums;
    int64_t final_count, batch_size, minibatches;
    int64_t adaptation_period; /* the steps between two adaptations of the learning rate, or 0 */
    double divergence_sum;     /* since the last one */
} Learner;

/* sac/sac.py. The critics' features begin with the actor's inputs and the action, and end with their two values. */
typedef struct {
    Trainable actor, critics, temperature; /* the last has one parameter, and no network */
    Network target_critics;
    float **target_parameters; /* in the order of the critics' own */
    /* The minibatches of all the updates, end to end. */
    Rows *obs, *next_obs;
    Rows actions, noise, next_noise;
    float *rewards, *discounts;
    int64_t batch_size, policy_delay;
    double target_entropy, target_rate;
} SoftLearner;
