#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/file.h"
#include "base/memory.h"
#include "cli/import/data_sets.h"
#include "cli/import/targets.h"
#include "cli/import/trainers.h"
#include "cli/import/training.h"

#define OWN_TEMPLATE \
    "nibble takes the model's own template; for another, set chat-template to a file"
#define WHOLE_ANSWERS "nibble trains each answer whole, through its end token"

/* clang-format off */
static const nb_key_rule rules[] = {
    {"base_model", NB_CARRIED, "model", NULL},
    {"output_dir", NB_CARRIED, "output", "./model-out"},
    {"sequence_len", NB_CARRIED, "max-length", "512"},
    {"lora_r", NB_CARRIED, "lora-r", NULL},
    {"lora_alpha", NB_CARRIED, "lora-alpha", NULL},
    {"lora_dropout", NB_CARRIED, "lora-dropout", NULL},
    {"peft_use_dora", NB_CARRIED, "dora", NULL},
    {"num_epochs", NB_CARRIED, "epochs", "1"},
    {"learning_rate", NB_CARRIED, "learning-rate", NULL},
    {"weight_decay", NB_CARRIED, "weight-decay", NULL},
    {"max_grad_norm", NB_CARRIED, "max-grad-norm", NULL},
    {"curriculum_sampling", NB_CARRIED, "no-shuffle", NULL},
    {"rl_beta", NB_CARRIED, "dpo-beta", NULL},
    {"seed", NB_CARRIED, "seed", "42"},

    {"adapter|load_in_4bit|lora_model_dir|lora_target_modules|lora_target_parameters|"
     "lora_target_linear|peft_use_rslora|peft_trainable_token_indices|tokens|special_tokens|"
     "datasets|test_datasets|val_set_size|train_on_inputs|excess_length_strategy|chat_template|"
     "chat_template_jinja|chat_template_kwargs|micro_batch_size|gradient_accumulation_steps|"
     "batch_size|sample_packing|dp_shard_size|dp_replicate_size|use_ray|ray_num_workers|max_steps|"
     "lr_scheduler|warmup_steps|warmup_ratio|eval_steps|evals_per_epoch|early_stopping_patience|"
     "save_steps|saves_per_epoch|rl|trl|dpo_loss_type|dpo_loss_weights|plugins",
     NB_BY_CODE, NULL, NULL},

    {"reward_model|process_reward_model", NB_REFUSED, "nibble trains no reward models", NULL},
    {"pretraining_dataset", NB_REFUSED,
     "nibble streams no data; list it under datasets, with type: completion", NULL},
    {"gptq", NB_REFUSED, "nibble reads no GPTQ weights; name the original model, with qlora", NULL},
    {"kd_trainer|diffusion|trainer_cls|reinit_weights", NB_REFUSED,
     "nibble has only supervised finetuning and DPO, of a trained model", NULL},

    {"load_in_8bit", NB_CHANGES,
     "nibble has no int8, so the base stays in 16 bits; quant: fp8 takes as little memory", NULL},
    NB_COMMON_RULES,
    {"bnb_config_kwargs|qat|quantization|model_quantization_config*|quantize_moe_experts",
     NB_CHANGES, "quant alone decides how nibble packs the base, experts included", NULL},
    {"revision_of_model|model_revision", NB_CHANGES,
     "nibble takes a model's newest commit; download that one, and name its folder", "main"},
    {"base_model_config|tokenizer_config|overrides_of_model_*|model_config|model_kwargs|"
     "added_tokens_overrides|rope_scaling", NB_CHANGES,
     "nibble takes the config and the tokenizer from the model's folder; edit a copy", NULL},
    {"processor_type|processor_kwargs|image_*", NB_CHANGES,
     "nibble trains on text, and refuses rows with pictures or sound", NULL},
    {"tokenizer_use_mistral_common", NB_CHANGES,
     "nibble takes the model's tokenizer.json and its chat template", NULL},
    {"optimizer", NB_CHANGES, NB_ONLY_ADAMW, NB_PLAIN_ADAMW},
    {"optim_*|adam_*|dion_*|qgalore_*", NB_CHANGES, NB_ONLY_ADAMW, NULL},
    {"loraplus_*|embedding_lr*|lr_groups", NB_CHANGES, "nibble has one rate for all values", NULL},
    {"lr_*|cosine_*|jagged_restart_*", NB_CHANGES, "nibble's schedules take no settings", NULL},
    {"lora_modules_to_save|unfrozen_parameters|fix_untrained_tokens", NB_CHANGES,
     "nibble trains no whole module; train-tokens trains rows of the embedding and the head", NULL},
    {"peft_init_lora_weights", NB_CHANGES, "a new adapter starts as PEFT's does by default", "true"},
    {"peft|peft_layer*|lora_*_pattern|lora_fan_in_fan_out|relora*|lisa_*", NB_CHANGES,
     "nibble trains one plain LoRA, alike in every layer", NULL},
    {"neftune_noise_alpha|use_eaft|eaft_*|use_pose|pose_*|scaling_softmax*|dpo_use_weighting|"
     "dpo_label_smoothing|rpo_alpha|s2_attention", NB_CHANGES,
     "nibble lacks this variant of training", NULL},
    {"default_system_message", NB_CHANGES, "put it in the rows, as a column system", NULL},
    {"dataset_exact_deduplication|min_sample_len|dataset_shard_*|dataloader_drop_last", NB_CHANGES,
     "nibble trains on every row; filter the data first", NULL},
    {"group_by_length|auto_find_batch_size", NB_CHANGES,
     "a step is batch-size examples, drawn at random", NULL},

    {"bf16|fp16|tf32|bfloat16|float16|float32|torch_dtype|fp32_norm*|embeddings_skip_upcast|"
     "peft_autocast_adapter_dtype", NB_HARMLESS, NB_ONLY_ROUNDING, NULL},
    {"*_attention|attn_implementation|flash_*|flex_attn_*|sdpa_varlen|*_attn_impl|dsv4_*|*_kernel|"
     "*_kernels|liger_*|unsloth_*|*cross_entropy*|tiled_mlp*|torch_compile*|use_scattermoe|"
     "use_sonicmoe|experts_implementation|llama4_linearized_experts|gradient_checkpointing*|"
     "selective_checkpointing|*_offloading|deepspeed|deepcompile|fsdp*|ddp*|device|device_map|"
     "world_size|local_rank|*_parallel_*|heads_k_stride|ring_attn_func|ray_*|resources_per_worker|"
     "max_memory|gpu_memory_limit|low_cpu_mem_usage|lora_on_cpu|qlora_sharded_model_loading|"
     "experimental_skip_move_to_device|gc_*|torch_empty_cache_steps|dataloader_*|"
     "dataset_prepared_path|dataset_processes|dataset_num_proc|dataset_keep_in_memory|"
     "skip_prepare_dataset|streaming*|remove_unused_columns|eval_batch_size|"
     "precompute_ref_log_probs|dpo_padding_free|accelerator_config",
     NB_HARMLESS, NB_ONLY_SPEED, NULL},
    {"pad_to_*|eval_sample_packing|sample_packing_*|multipack_*|batch_flattening|"
     "resize_token_embeddings_to_32x", NB_HARMLESS, "nibble never pads", NULL},
    {"shuffle_*merg*_datasets", NB_HARMLESS, "nibble shuffles all data together", NULL},
    {"eot_tokens", NB_HARMLESS, "nibble finds a turn's end token in the template", NULL},
    {"freeze_mm_modules", NB_HARMLESS, "nibble adapts only the text model", NULL},
    {"model_type|type_of_model|tokenizer_*|trust_remote_code|hf_use_auth_token|"
     "is_*_derived_model|strict|gptq_*", NB_HARMLESS, NB_ONLY_LOADING, NULL},
    {"logging_steps|debug|use_wandb|wandb_*|*mlflow*|use_comet|comet_*|use_swanlab|swanlab_*|"
     "use_trackio|trackio_*|use_otel_metrics|otel_*|use_tensorboard|profiler_*|include_tk*|"
     "include_tokens_per_second|gradio_*", NB_HARMLESS, NB_ONLY_REPORTS, NULL},
    {"eval_*|do_*_eval|bench_*|generate_samples|*generation_*|metric_for_best_model|"
     "greater_is_better", NB_HARMLESS,
     "nibble evaluates the loss, and keeps the best adapter in best/", NULL},
    {"loss_watchdog_*", NB_HARMLESS, "nibble stops only at a loss that is not finite", NULL},
    {"save_*|auto_resume_from_checkpoints|dynamic_checkpoint", NB_HARMLESS, NB_ONLY_SAVING, NULL},
    {"hub_*|push_dataset_to_hub", NB_HARMLESS, NB_ONLY_UPLOADS, NULL},
    {"merge_*", NB_HARMLESS, "nibble merge does that", NULL},
    {0},
};

static const nb_key_rule data_set_rules[] = {
    {"path|name|split|revision|data_files|type|field|field_messages|field_tools|field_chosen|"
     "field_rejected|message_property_mappings|message_field_role|message_field_content|roles",
     NB_BY_CODE, NULL, NULL},
    {"chat_template|chat_template_jinja", NB_CHANGES, OWN_TEMPLATE, "tokenizer_default"},
    {"roles_to_train", NB_CHANGES, "nibble trains the assistant, or all with train-on", "assistant"},
    {"train_on_eos|train_on_eot", NB_CHANGES, WHOLE_ANSWERS, "turn"},
    {"message_field_training", NB_CHANGES,
     "nibble reads such a mark by its name", "train|training|weight"},
    {"message_field_training_detail", NB_CHANGES, WHOLE_ANSWERS, NULL},
    {"field_thinking|template_thinking_key", NB_CHANGES,
     "nibble finds reasoning only under its usual names", "reasoning_content|thinking"},
    {"drop_system_message|split_thinking|input_transform|shards*", NB_CHANGES,
     "nibble takes the rows as they are; change the data first", NULL},
    {"ds_type|trust_remote_code|preprocess_shards", NB_HARMLESS,
     "nibble knows a format by its content, and runs no code", NULL},
    {0},
};

/* A type that is a mapping names the columns, and has a prompt of the user's own. */
static const nb_key_rule own_type_rules[] = {
    {"field_system|field_instruction|field_input|field_output|field_prompt|field_chosen|"
     "field_rejected", NB_BY_CODE, NULL, NULL},
    {"*format|system_prompt", NB_CHANGES, OWN_TEMPLATE, NULL},
    {0},
};

static const nb_key_rule special_token_rules[] = {
    {"additional_special_tokens", NB_BY_CODE, NULL, NULL},
    {"pad_token", NB_HARMLESS, "nibble never pads", NULL},
    {"*", NB_CHANGES, "nibble takes the tokenizer's own, which may be the same", NULL},
    {0},
};

static const nb_key_rule trl_rules[] = {
    {"beta", NB_CARRIED, "dpo-beta", NULL},
    {0},
};
/* clang-format on */

/* -- Data -- */

/* A name on the hub is OWNER/NAME. */
static bool is_local(const char *path)
{
    return nb_names_data_file(path) || nb_path_exists(path) || strchr("./~", path[0]) ||
           strchr(path, '/') != strrchr(path, '/');
}

static void carry_place(nb_translation *t, const char *option, const char *key, const json_t *entry)
{
    const char *path = nb_their_text(t, entry, "path"), *split = nb_their_text(t, entry, "split");
    const char *usual_split = strcmp(option, "data") == 0 ? "train" : "test";
    nb_list files = nb_their_list(t, entry, "data_files", "");
    nb_their_data_set set = {.name = path,
                             .subset = nb_their_text(t, entry, "name"),
                             .split = split ? split : usual_split,
                             .revision = nb_their_text(t, entry, "revision"),
                             .is_local = path && is_local(path)};
    if (!path)
        nb_leave_out(t, NB_REFUSED, key, "it has no path; give one");
    else if (files.count == 0)
        nb_carry_data_set(t, option, key, set);
    /* A path such as "json" names only the format of the files. */
    else if (!set.is_local && strchr(path, '/'))
        nb_leave_out(t, NB_REFUSED, key,
                     "nibble takes a split of a data set on the hub, and no data_files; download "
                     "them from %s, and give each as a path",
                     path);
    /* Their slice runs through all the files, and ours would be taken of each. */
    if (files.count > 1 && split && strchr(split, '[')) {
        nb_leave_out(t, NB_CHANGES, key,
                     "nibble takes every row of several data_files, and not %s; name them by one "
                     "pattern, with that slice",
                     split);
        split = NULL;
    }
    for (size_t i = 0; i < files.count; i++)
        nb_carry_data_set(t, option, key,
                          (nb_their_data_set){files.items[i], .split = split ? split : "train",
                                              .is_local = true});
    nb_list_free(&files);
}

static void check_messages(nb_translation *t, const char *key, const json_t *entry)
{
    const json_t *mappings = json_object_get(entry, "message_property_mappings");
    const char *ours, *role = nb_their_text(t, entry, "message_field_role"),
                      *content = nb_their_text(t, entry, "message_field_content");
    json_t *value;
    bool is_read = (!role || nb_reads_message_key("role", role)) &&
                   (!content || nb_reads_message_key("content", content));
    json_object_foreach ((json_t *)mappings, ours, value) {
        const char *theirs = nb_their_text(t, mappings, ours);
        bool is_main = nb_choice_find("role|content", ours) >= 0;
        is_read &=
            !theirs || (is_main ? nb_reads_message_key(ours, theirs) : !strcmp(ours, theirs));
    }
    const json_t *roles = json_object_get(entry, "roles");
    json_object_foreach ((json_t *)roles, ours, value) {
        nb_list names = nb_their_list(t, roles, ours, "");
        for (size_t i = 0; i < names.count; i++)
            is_read &= nb_reads_role(ours, names.items[i]);
        nb_list_free(&names);
    }
    if (!is_read)
        nb_leave_out(t, NB_CHANGES, key, NB_UNKNOWN_NAMES);
}

static void carry_type(nb_translation *t, const char *key, const json_t *entry)
{
    static const char *const own_fields[][2] = {
        {"system", "field_system"},    {"instruction", "field_instruction"},
        {"input", "field_input"},      {"output", "field_output"},
        {"question", "field_prompt"},  {"chosen", "field_chosen"},
        {"rejected", "field_rejected"}};
    const json_t *own = json_object_get(entry, "type");
    if (json_is_object(own)) {
        char *prefix = nb_format("%s.", key);
        nb_apply_rules(t, own, prefix, own_type_rules);
        free(prefix);
        for (size_t i = 0; i < NB_COUNT(own_fields); i++)
            nb_read_column(t, own_fields[i][0], nb_their_text(t, own, own_fields[i][1]));
        return;
    }
    const char *type = nb_their_text(t, entry, "type");
    if (!type || strncmp(type, "chat_template", strlen("chat_template")) == 0)
        return;
    if (strcmp(type, "completion") == 0)
        nb_leave_out(t, NB_CHANGES, key,
                     "nibble cuts a text at max-length, where Axolotl makes more examples of it");
    else
        nb_leave_out(t, NB_CHANGES, key,
                     "%s is a prompt of Axolotl's own, while nibble goes by a row's columns and "
                     "the model's chat template; check with nibble data",
                     type);
    /* Three strings would otherwise be taken as they are, without a template. */
    if (fnmatch("*.prompt_pairs", type, 0) == 0)
        nb_read_column(t, "question", "prompt");
}

static void carry_data_sets(nb_translation *t, const char *option, const char *list_key)
{
    static const char *const fields[][2] = {{"text", "field"},
                                            {"messages", "field_messages"},
                                            {"tools", "field_tools"},
                                            {"chosen", "field_chosen"},
                                            {"rejected", "field_rejected"}};
    const json_t *list = nb_json_get(t->job, list_key);
    if (list && !json_is_array(list))
        nb_leave_out(t, NB_REFUSED, list_key, "expected a list of data sets, each with a path");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        char *key = nb_format("%s[%zu]", list_key, i), *prefix = nb_format("%s.", key),
             *type_key = nb_format("%s.type", key);
        t->data_set_count++;
        carry_place(t, option, key, entry);
        carry_type(t, type_key, entry);
        check_messages(t, key, entry);
        for (size_t j = 0; j < NB_COUNT(fields); j++)
            nb_read_column(t, fields[j][0], nb_their_text(t, entry, fields[j][1]));
        nb_apply_rules(t, entry, prefix, data_set_rules);
        free(type_key);
        free(prefix);
        free(key);
    }
}

static void carry_template(nb_translation *t)
{
    const char *name = nb_their_text(t, t->job, "chat_template");
    const char *jinja = nb_their_text(t, t->job, "chat_template_jinja");
    if (jinja && !strchr(jinja, '{'))
        nb_set_option(t, "chat-template", "chat_template_jinja", "%s", jinja);
    else if (jinja)
        nb_leave_out(t, NB_CHANGES, "chat_template_jinja", OWN_TEMPLATE);
    else if (name && fnmatch("tokenizer_default*", name, 0) == 0)
        nb_leave_out(t, NB_HARMLESS, "chat_template", "nibble does as this value says");
    else if (name)
        nb_leave_out(t, NB_CHANGES, "chat_template", OWN_TEMPLATE);

    const json_t *variables = nb_json_get(t->job, "chat_template_kwargs");
    const char *variable;
    json_t *value, *carried = json_object();
    json_object_foreach ((json_t *)variables, variable, value) {
        if (json_is_string(value) || json_is_boolean(value))
            json_object_set(carried, variable, value);
    }
    if (json_object_size(carried) > 0)
        json_object_set(t->options, "template-vars", carried);
    if (variables &&
        (!json_is_object(variables) || json_object_size(carried) < json_object_size(variables)))
        nb_leave_out(
            t, NB_CHANGES, "chat_template_kwargs",
            "only plain values are carried over; add the others to template-vars, as JSON");
    json_decref(carried);
}

static void carry_data(nb_translation *t)
{
    carry_data_sets(t, "data", "datasets");
    if (!json_object_get(t->options, "data"))
        nb_leave_out(t, NB_REFUSED, "datasets", "the job has none; list at least one");
    carry_data_sets(t, "eval-data", "test_datasets");
    nb_carry_columns(t, "datasets", (nb_list){0});
    carry_template(t);
    if (nb_their_switch(t, "train_on_inputs"))
        nb_set_option(t, "train-on", "train_on_inputs", "all");
    const char *long_rows = nb_their_text(t, t->job, "excess_length_strategy");
    if (!long_rows || strcmp(long_rows, "truncate") != 0)
        nb_leave_out(t, NB_CHANGES, "excess_length_strategy",
                     "nibble cuts a row at max-length, where Axolotl by default drops it; nibble "
                     "data counts such rows");
}

/* -- The adapter -- */

static void add_tokens(nb_translation *t, const char *option, const json_t *mapping,
                       const char *key)
{
    nb_list tokens = nb_their_list(t, mapping, key, "");
    for (size_t i = 0; i < tokens.count; i++)
        nb_add_to_option(t, option, tokens.items[i]);
    nb_list_free(&tokens);
}

static void carry_tokens(nb_translation *t)
{
    const json_t *special = json_object_get(t->job, "special_tokens");
    nb_apply_rules(t, special, "special_tokens.", special_token_rules);
    add_tokens(t, "add-tokens", t->job, "tokens");
    add_tokens(t, "add-tokens", special, "additional_special_tokens");
    nb_explain_option(t, "add-tokens", "as special tokens; take out any that the tokenizer has");
    if (json_is_object(json_object_get(t->job, "peft_trainable_token_indices")))
        nb_leave_out(t, NB_CHANGES, "peft_trainable_token_indices",
                     "nibble trains the same rows of the embedding and the head; set train-tokens");
    else
        add_tokens(t, "train-tokens", t->job, "peft_trainable_token_indices");
}

static void carry_targets(nb_translation *t)
{
    static const char *const lists[] = {"lora_target_modules", "lora_target_parameters"};
    bool takes_all = nb_their_switch(t, "lora_target_linear");
    if (takes_all)
        nb_carry_target_names(t, "lora_target_linear", NB_LIST("all-linear"));
    for (size_t i = 0; i < NB_COUNT(lists); i++) {
        nb_list names = nb_their_list(t, t->job, lists[i], "");
        bool is_pattern = i == 0 && names.count == 1 && nb_json_text(t->job, lists[i]) &&
                          strcmp(names.items[0], "all-linear") != 0;
        if (is_pattern && takes_all)
            nb_leave_out(t, NB_HARMLESS, lists[i], "lora_target_linear takes every module");
        else if (is_pattern)
            nb_carry_target_pattern(t, lists[i], names.items[0]);
        else
            nb_carry_target_names(t, lists[i], names);
        nb_list_free(&names);
    }
}

static void carry_adapter(nb_translation *t, bool is_qlora)
{
    bool is_4bit = nb_their_switch(t, "load_in_4bit");
    nb_set_option(t, "quant", "adapter", "%s", is_qlora || is_4bit ? "nf4" : "none");
    if (is_4bit && !is_qlora)
        nb_leave_out(t, NB_CHANGES, "load_in_4bit",
                     "Axolotl heeds it only with adapter: qlora; for a base in 16 bits, set quant: "
                     "none");
    carry_targets(t);
    carry_tokens(t);
    nb_carry_rslora(t, "peft_use_rslora");
    const char *folder = nb_their_text(t, t->job, "lora_model_dir");
    if (folder)
        nb_carry_initial_adapter(t, "lora_model_dir", folder);
    else if (!json_object_get(t->options, "target-modules"))
        nb_leave_out(t, NB_REFUSED, "lora_target_modules",
                     "it names no module that nibble can adapt; set lora_target_linear: true");
}

/* -- Training -- */

static void carry_batch(nb_translation *t)
{
    nb_their_batch batch = {
        .micro_batch = nb_their_number(t, "micro_batch_size", 1),
        .accumulation = nb_their_number(t, "gradient_accumulation_steps", 0),
        .device_count = 1,
        .packing_key = nb_their_switch(t, "sample_packing") ? "sample_packing" : NULL,
        .key = "micro_batch_size",
    };
    /* Axolotl's batch_size is that of one device. */
    if (batch.accumulation == 0)
        batch.accumulation =
            floor(nb_their_number(t, "batch_size", batch.micro_batch) / fmax(batch.micro_batch, 1));
    if (nb_json_get(t->job, "dp_shard_size") || nb_json_get(t->job, "dp_replicate_size")) {
        batch.device_key = "dp_shard_size and dp_replicate_size";
        batch.device_count =
            nb_their_number(t, "dp_shard_size", 1) * nb_their_number(t, "dp_replicate_size", 1);
    } else if (nb_their_switch(t, "use_ray")) {
        batch.device_key = "ray_num_workers";
        /* Devices that split a model or a sequence among them work on the same examples. */
        double sharing_count = nb_their_number(t, "tensor_parallel_size", 1) *
                               nb_their_number(t, "context_parallel_size", 1);
        batch.device_count = nb_their_number(t, "ray_num_workers", 1) / fmax(sharing_count, 1);
    }
    nb_carry_batch(t, batch);
}

/* As Axolotl has it: so many times an epoch is a share of all steps, and beats a count of steps. */
static double interval_of(nb_translation *t, const char **key, const char *per_epoch_key)
{
    double count = nb_their_number(t, per_epoch_key, 0) * nb_their_number(t, "num_epochs", 1);
    if (count > 1) {
        *key = per_epoch_key;
        return 1 / count;
    }
    if (count > 0)
        nb_leave_out(t, NB_HARMLESS, per_epoch_key, "nibble evaluates and saves at the end");
    return nb_their_number(t, *key, 0);
}

static void carry_steps(nb_translation *t)
{
    carry_batch(t);
    nb_carry_length_and_schedule(t, "lr_scheduler", "cosine");
    if (!nb_carry_warmup(t)) {
        nb_set_option(t, "warmup-steps", "warmup_ratio", "0.03");
        nb_explain_option(t, "warmup-steps", "Axolotl's default, which it caps at 100 steps");
    } else if (nb_their_number(t, "warmup_steps", 0) == 1) {
        nb_set_option(t, "warmup-steps", "warmup_steps", "2");
        nb_explain_option(t, "warmup-steps", "Axolotl makes 2 of 1");
    }
    const char *eval_key = "eval_steps", *save_key = "save_steps";
    double eval_interval = interval_of(t, &eval_key, "evals_per_epoch");
    double save_interval = interval_of(t, &save_key, "saves_per_epoch");
    nb_carry_evaluation(t, "val_set_size", eval_key, eval_interval, "early_stopping_patience");
    nb_carry_interval(t, "save-steps", save_key, save_interval);
}

/* TRL sums a list of losses, each with its weight. We have one, and the supervised loss. */
static void carry_dpo_loss(nb_translation *t)
{
    nb_list losses = nb_their_list(t, t->job, "dpo_loss_type", "");
    nb_list weights = nb_their_list(t, t->job, "dpo_loss_weights", "");
    for (size_t i = 0; i < losses.count; i++) {
        const char *weight = i < weights.count ? weights.items[i] : "1";
        if (strcmp(losses.items[i], "sft") == 0 && losses.count > 1)
            nb_set_option(t, "sft-weight", "dpo_loss_weights", "%s", weight);
        else if (json_object_get(t->options, "dpo-loss") || strtod(weight, NULL) != 1)
            nb_leave_out(t, NB_REFUSED, "dpo_loss_type",
                         "nibble takes one loss of weight 1, and sft beside it; leave only those");
        else
            nb_set_option(t, "dpo-loss", "dpo_loss_type", "%s", losses.items[i]);
    }
    nb_list_free(&weights);
    nb_list_free(&losses);
}

static void check_plugins(nb_translation *t)
{
    nb_list plugins = nb_their_list(t, t->job, "plugins", "");
    for (size_t i = 0; i < plugins.count; i++) {
        char *key = nb_format("plugins (%s)", plugins.items[i]);
        if (fnmatch("axolotl.integrations.@(cut_cross_entropy|liger|kernels|expert_parallel|"
                    "swanlab|lm_eval).*",
                    plugins.items[i], FNM_EXTMATCH) == 0)
            nb_leave_out(t, NB_HARMLESS, key, "it is for speed or for reports");
        else
            nb_leave_out(t, NB_CHANGES, key, "nibble has no plugins");
        free(key);
    }
    nb_list_free(&plugins);
}

void nb_translate_axolotl(nb_translation *t)
{
    const char *rl = nb_their_text(t, t->job, "rl"), *adapter = nb_their_text(t, t->job, "adapter");
    bool is_dpo = rl && strcmp(rl, "false") != 0;
    if (is_dpo && nb_choice_find("dpo|ipo", rl) < 0)
        nb_leave_out(t, NB_REFUSED, "rl",
                     "nibble has no %s, only supervised finetuning, dpo and ipo", rl);
    if (!adapter)
        nb_leave_out(t, NB_REFUSED, "adapter",
                     "without one this is full finetuning, and nibble trains only adapters; add "
                     "adapter: lora and lora_target_linear: true, with a higher learning_rate");
    else if (nb_choice_find("lora|qlora", adapter) < 0)
        nb_leave_out(t, NB_REFUSED, "adapter", "nibble has no %s, only lora and qlora", adapter);

    nb_apply_rules(t, t->job, "", rules);
    check_plugins(t);
    carry_data(t);
    carry_adapter(t, adapter && strcasecmp(adapter, "qlora") == 0);
    carry_steps(t);
    nb_apply_rules(t, json_object_get(t->job, "trl"), "trl.", trl_rules);
    carry_dpo_loss(t);
    if (is_dpo && strcasecmp(rl, "ipo") == 0)
        nb_set_option(t, "dpo-loss", "rl", "ipo");
    nb_set_objective(t, "rl", is_dpo);
}
