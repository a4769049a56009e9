#include <stdlib.h>
#include <string.h>

#include "base/choice.h"
#include "base/memory.h"
#include "cli/import/data_sets.h"
#include "cli/import/targets.h"
#include "cli/import/trainers.h"
#include "cli/import/training.h"

#define CATALOG_FILE "dataset_info.json"
#define NO_DOWNLOAD "nibble reads files and whole splits on the Hugging Face hub; download the data"

/* clang-format off */
static const nb_key_rule rules[] = {
    {"model_name_or_path", NB_CARRIED, "model", NULL},
    {"output_dir", NB_CARRIED, "output", "trainer_output"},
    {"cutoff_len", NB_CARRIED, "max-length", "2048"},
    {"lora_rank", NB_CARRIED, "lora-r", "8"},
    {"lora_alpha", NB_CARRIED, "lora-alpha", NULL},
    {"lora_dropout", NB_CARRIED, "lora-dropout", NULL},
    {"use_dora", NB_CARRIED, "dora", NULL},
    {"num_train_epochs", NB_CARRIED, "epochs", "3"},
    {"learning_rate", NB_CARRIED, "learning-rate", "5e-5"},
    {"weight_decay", NB_CARRIED, "weight-decay", NULL},
    {"max_grad_norm", NB_CARRIED, "max-grad-norm", NULL},
    {"disable_shuffling", NB_CARRIED, "no-shuffle", NULL},
    {"pref_beta", NB_CARRIED, "dpo-beta", NULL},
    {"seed", NB_CARRIED, "seed", "42"},

    {"stage|finetuning_type|do_train|quantization_bit|adapter_name_or_path|lora_target|use_rslora|"
     "add_tokens|add_special_tokens|dataset|eval_dataset|dataset_dir|max_samples|val_size|"
     "train_on_prompt|enable_thinking|per_device_train_batch_size|gradient_accumulation_steps|"
     "packing|neat_packing|ray_num_workers|max_steps|lr_scheduler_type|warmup_steps|warmup_ratio|"
     "eval_steps|early_stopping_steps|save_steps|pref_loss|pref_ftx", NB_BY_CODE, NULL, NULL},

    {"train_from_scratch", NB_REFUSED, "nibble adapts a trained model", NULL},
    {"create_new_adapter", NB_REFUSED,
     "nibble stacks no adapters; nibble merge the first, and name the result as the model", NULL},
    {"ref_model|ref_model_adapters", NB_REFUSED,
     "the reference of nibble's DPO is the model that the job begins with", NULL},

    {"template", NB_CHANGES,
     "nibble takes the model's own chat template, which may differ from LlamaFactory's; check with "
     "nibble data, and for another set chat-template to a file", NULL},
    {"default_system", NB_CHANGES, "put it in the rows, as a column system", NULL},
    {"tool_format|preserve_thinking|split_special_tokens", NB_CHANGES,
     "the model's own template and tokenizer decide that", NULL},
    {"mask_history", NB_CHANGES,
     "nibble trains every answer of a chat; give the earlier ones \"weight\": 0", NULL},
    {"mix_strategy|interleave_probs", NB_CHANGES, "nibble shuffles all data together", "concat"},
    {"tokenized_path", NB_CHANGES, "nibble tokenizes the data sets anew", NULL},
    {"group_by_length|auto_find_batch_size|dataloader_drop_last", NB_CHANGES,
     "a step is batch-size examples, drawn at random", NULL},
    {"quantization_method", NB_CHANGES, "nibble packs as bitsandbytes does", "bnb|bitsandbytes"},
    {"quantization_type|double_quantization", NB_CHANGES,
     "nibble's 4 bits are NF4, double quantized", "nf4|true"},
    NB_COMMON_RULES,
    {"model_revision", NB_CHANGES,
     "nibble takes a model's newest commit; download that one, and name its folder", "main"},
    {"adapter_folder", NB_CHANGES, "add it to the path of init-adapter", NULL},
    {"rope_scaling|new_special_tokens_config", NB_CHANGES,
     "nibble takes the config and the tokenizer from the model's folder; edit a copy", NULL},
    {"optim", NB_CHANGES, NB_ONLY_ADAMW, NB_PLAIN_ADAMW},
    {"optim_*|*galore*|*apollo*|*badam*|use_adam_mini|use_muon", NB_CHANGES, NB_ONLY_ADAMW, NULL},
    {"loraplus_*", NB_CHANGES, "nibble has one rate for all values", NULL},
    {"lr_scheduler_kwargs", NB_CHANGES, "nibble's schedules take no settings", NULL},
    {"additional_target", NB_CHANGES,
     "nibble trains no whole module; train-tokens trains rows of the embedding and the head", NULL},
    {"pissa_*|init_special_tokens", NB_CHANGES, "a new adapter starts as PEFT's does by default", NULL},
    {"freeze_vision_tower|freeze_multi_modal_projector", NB_CHANGES,
     "nibble adapts only the text model", "true"},
    {"freeze_language_model", NB_CHANGES, "nibble adapts only the text model", NULL},
    {"neftune_noise_alpha|label_smoothing_factor|dpo_label_smoothing|pref_bco_weight|ld_alpha|"
     "use_*_loss|*ft_alpha|moe_aux_loss_coef|shift_attn|mixture_of_depths|use_llama_pro",
     NB_CHANGES, "nibble lacks this variant of training", NULL},

    {"bf16|fp16|tf32|pure_bf16|mixed_precision|upcast_*|fp8_*", NB_HARMLESS, NB_ONLY_ROUNDING, NULL},
    {"flash_attn|enable_liger_kernel|use_unsloth*|use_v1_kernels|use_kt|kt_*|torch_compile*|"
     "*gradient_checkpointing*|use_reentrant_gc|deepspeed|fsdp*|ddp_*|ray_*|master_*|"
     "resources_per_worker|placement_strategy|low_cpu_mem_usage|offload_folder|"
     "quantization_device_map|dataloader_*|preprocessing_*|overwrite_cache|streaming|buffer_size|"
     "*_parallel*|use_mca|use_megatron_bridge|use_distributed_optimizer|overlap_*|"
     "data_shared_file_system|per_device_eval_batch_size|remove_unused_columns",
     NB_HARMLESS, NB_ONLY_SPEED, NULL},
    {"image_*|video_*|audio_*|media_dir|crop_to_patches|use_audio_in_video", NB_HARMLESS,
     "it is only for pictures and sound, which the data sets do not have", NULL},
    {"resize_vocab", NB_HARMLESS, "nibble makes room for the tokens that it adds", NULL},
    {"trust_remote_code|use_fast_tokenizer|cache_dir|*_hub_token", NB_HARMLESS, NB_ONLY_LOADING, NULL},
    {"logging_*|log_level|report_to|run_name|plot_loss|use_swanlab|swanlab_*|disable_tqdm|"
     "include_*|print_param_status|*profile*", NB_HARMLESS, NB_ONLY_REPORTS, NULL},
    {"do_eval|do_predict|eval_*|evaluation_strategy|compute_accuracy|predict_with_generate|"
     "metric_for_best_model|greater_is_better", NB_HARMLESS,
     "nibble evaluates the loss, and keeps the best adapter in best/", NULL},
    {"save_*|overwrite_output_dir", NB_HARMLESS, NB_ONLY_SAVING, NULL},
    {"push_to_hub|hub_*", NB_HARMLESS, NB_ONLY_UPLOADS, NULL},
    {0},
};

/* Of an entry in the catalog, and of its columns. */
static const nb_key_rule data_set_rules[] = {
    {"hf_hub_url|ms_hub_url|om_hub_url|file_name|subset|split|formatting|ranking|columns|tags",
     NB_BY_CODE, NULL, NULL},
    {"script_url|cloud_file_name|folder", NB_REFUSED, NO_DOWNLOAD, NULL},
    {"num_samples", NB_CHANGES, "nibble takes every row once; draw the sample first", NULL},
    {0},
};

static const nb_key_rule column_rules[] = {
    {"prompt|query|response|history|messages|system|tools|chosen|rejected", NB_BY_CODE, NULL, NULL},
    {"images|videos|audios", NB_REFUSED, "nibble trains on text alone", NULL},
    {"kto_tag", NB_REFUSED, "nibble has no KTO", NULL},
    {0},
};
/* clang-format on */

/* -- Data -- */

static void check_tags(nb_translation *t, const char *key, const json_t *tags)
{
    static const char *const roles[][2] = {{"system", "system_tag"},
                                           {"user", "user_tag"},
                                           {"assistant", "assistant_tag"},
                                           {"tool", "observation_tag"},
                                           {"function_call", "function_tag"}};
    const char *role = nb_json_text(tags, "role_tag"), *content = nb_json_text(tags, "content_tag");
    bool is_read = (!role || nb_reads_message_key("role", role)) &&
                   (!content || nb_reads_message_key("content", content));
    for (size_t i = 0; i < NB_COUNT(roles); i++) {
        const char *name = nb_json_text(tags, roles[i][1]);
        is_read &= !name || nb_reads_role(roles[i][0], name);
    }
    if (!is_read)
        nb_leave_out(t, NB_CHANGES, key, NB_UNKNOWN_NAMES);
}

/* Once an entry names any column, it reads only those that it names. */
static const char *column_of(const json_t *entry, const char *name, const char *usual)
{
    const json_t *columns = json_object_get(entry, "columns");
    return columns ? nb_json_text(columns, name) : usual;
}

static void carry_columns(nb_translation *t, const char *key, const json_t *entry, bool is_text)
{
    static const char *const alike[] = {"system", "tools", "chosen", "rejected"};
    const char *formatting = nb_json_text(entry, "formatting");
    if (is_text) {
        nb_read_column(t, "text", column_of(entry, "prompt", "instruction"));
        return;
    }
    for (size_t i = 0; i < NB_COUNT(alike); i++)
        nb_read_column(t, alike[i], column_of(entry, alike[i], NULL));
    if (formatting && strcmp(formatting, "alpaca") != 0) {
        nb_read_column(t, "messages", column_of(entry, "messages", "conversations"));
        check_tags(t, key, json_object_get(entry, "tags"));
        return;
    }
    nb_read_column(t, "instruction", column_of(entry, "prompt", "instruction"));
    nb_read_column(t, "input", column_of(entry, "query", "input"));
    nb_read_column(t, "output", column_of(entry, "response", "output"));
    nb_read_column(t, "history", column_of(entry, "history", NULL));
    if (column_of(entry, "query", "input"))
        nb_leave_out(t, NB_CHANGES, key,
                     "where a row has an input, nibble puts a blank line before it, and "
                     "LlamaFactory only a line end");
}

/* max_samples takes the first rows of each data set, as a slice does. The caller frees it. */
static char *split_of(nb_translation *t, const json_t *entry)
{
    const char *split = nb_json_text(entry, "split");
    split = split ? split : "train";
    double max_samples = nb_their_number(t, "max_samples", 0);
    if (max_samples > 0 && !strpbrk(split, "[+"))
        return nb_format("%s[:%.0f]", split, max_samples);
    if (max_samples > 0)
        nb_leave_out(t, NB_CHANGES, "max_samples", "nibble takes all of %s; narrow its slice",
                     split);
    return nb_strdup(split);
}

static void carry_data_set(nb_translation *t, const char *option, const char *name,
                           const json_t *entry, const char *folder, bool is_text)
{
    char *key = nb_format("dataset (%s)", name), *prefix = nb_format(CATALOG_FILE ": %s.", name),
         *column_prefix = nb_format("%scolumns.", prefix);
    nb_apply_rules(t, entry, prefix, data_set_rules);
    nb_apply_rules(t, json_object_get(entry, "columns"), column_prefix, column_rules);
    const char *hub = nb_json_text(entry, "hf_hub_url"), *file = nb_json_text(entry, "file_name");
    char *split = split_of(t, entry);
    char *path = !file ? NULL : *file == '/' ? nb_strdup(file) : nb_format("%s/%s", folder, file);
    if (hub || path)
        nb_carry_data_set(t, option, key,
                          (nb_their_data_set){.name = hub ? hub : path,
                                              .subset = hub ? nb_json_text(entry, "subset") : NULL,
                                              .split = split,
                                              .is_local = !hub});
    else
        nb_leave_out(t, NB_REFUSED, key, "it has no hf_hub_url or file_name; " NO_DOWNLOAD);
    t->data_set_count++;
    carry_columns(t, key, entry, is_text);
    free(path);
    free(split);
    free(column_prefix);
    free(prefix);
    free(key);
}

/* NULL if it cannot be read, or if names are those of the hub. */
static json_t *read_catalog(nb_translation *t, const char *folder)
{
    if (strcmp(folder, "ONLINE") == 0)
        return NULL;
    if (strncmp(folder, "REMOTE:", strlen("REMOTE:")) == 0) {
        nb_leave_out(t, NB_REFUSED, "dataset_dir",
                     "nibble does not fetch a " CATALOG_FILE "; download it, and name its folder");
        return NULL;
    }
    char *path = nb_format("%s/" CATALOG_FILE, folder);
    nb_error err;
    json_t *catalog = nb_json_read(path, 0, &err);
    if (!catalog) {
        nb_make_printable(err.message);
        nb_leave_out(t, NB_REFUSED, "dataset_dir",
                     "%s; import from the folder in which LlamaFactory runs, or set dataset_dir",
                     err.message);
    }
    free(path);
    return catalog;
}

static void carry_data(nb_translation *t, bool is_text)
{
    static const char *const lists[][2] = {{"data", "dataset"}, {"eval-data", "eval_dataset"}};
    const char *folder = nb_their_text(t, t->job, "dataset_dir");
    folder = folder ? folder : "data";
    json_t *catalog = read_catalog(t, folder);
    for (size_t i = 0; i < NB_COUNT(lists); i++) {
        nb_list names = nb_their_list(t, t->job, lists[i][1], ", ");
        for (size_t j = 0; j < names.count; j++) {
            const char *name = names.items[j];
            json_t *entry = catalog ? json_incref(json_object_get(catalog, name))
                                    : json_pack("{ss}", "hf_hub_url", name);
            if (entry)
                carry_data_set(t, lists[i][0], name, entry, folder, is_text);
            else
                nb_leave_out(t, NB_REFUSED, lists[i][1],
                             "%s/" CATALOG_FILE " has no \"%s\"; correct the name", folder, name);
            json_decref(entry);
        }
        nb_list_free(&names);
    }
    json_decref(catalog);
    if (!json_object_get(t->options, "data"))
        nb_leave_out(t, NB_REFUSED, "dataset", "the job has none; name at least one");
    nb_carry_columns(t, "dataset", NB_LIST("system", "tools", "history", "input"));

    nb_explain_option(t, "max-length",
                      "a longer row loses its end, where LlamaFactory cuts prompt and answer");
    if (nb_their_switch(t, "train_on_prompt"))
        nb_set_option(t, "train-on", "train_on_prompt", "all");
    if (nb_json_get(t->job, "enable_thinking"))
        json_object_set_new(
            t->options, "template-vars",
            json_pack("{sb}", "enable_thinking", nb_their_switch(t, "enable_thinking")));
}

/* -- The adapter -- */

static void carry_adapter(nb_translation *t, bool is_dpo)
{
    double bits = nb_their_number(t, "quantization_bit", 16);
    nb_set_option(t, "quant", "quantization_bit", "%s", bits <= 4 ? "nf4" : "none");
    if (bits != 4 && bits != 16)
        nb_leave_out(t, NB_CHANGES, "quantization_bit",
                     "nibble has no integers of %g bits; quant is nf4, fp8 or none", bits);
    if (!json_object_get(t->options, "lora-alpha")) {
        nb_set_option(t, "lora-alpha", "lora_alpha", "%.15g",
                      2 * nb_their_number(t, "lora_rank", 8));
        nb_explain_option(t, "lora-alpha", "LlamaFactory's default, twice the rank");
    }
    nb_carry_rslora(t, "use_rslora");

    nb_list targets = nb_their_list(t, t->job, "lora_target", ", ");
    bool takes_all = targets.count == 0 || strcmp(targets.items[0], "all") == 0;
    nb_carry_target_names(t, "lora_target", takes_all ? NB_LIST("all-linear") : targets);
    nb_list_free(&targets);
    if (!json_object_get(t->options, "target-modules"))
        nb_leave_out(t, NB_REFUSED, "lora_target",
                     "it names no module that nibble can adapt; set it to all");

    static const char *const token_keys[] = {"add_tokens", "add_special_tokens"};
    for (size_t i = 0; i < NB_COUNT(token_keys); i++) {
        nb_list tokens = nb_their_list(t, t->job, token_keys[i], ", ");
        for (size_t j = 0; j < tokens.count; j++)
            nb_add_to_option(t, "add-tokens", tokens.items[j]);
        nb_list_free(&tokens);
    }
    nb_explain_option(t, "add-tokens", "as special tokens; take out any that the tokenizer has");

    nb_list adapters = nb_their_list(t, t->job, "adapter_name_or_path", ",");
    if (adapters.count > 1)
        nb_leave_out(t, NB_REFUSED, "adapter_name_or_path",
                     "nibble stacks no adapters; nibble merge all but the last into the model");
    else if (adapters.count == 1)
        nb_carry_initial_adapter(t, "adapter_name_or_path", adapters.items[0]);
    if (adapters.count == 1 && is_dpo)
        nb_leave_out(t, NB_CHANGES, "adapter_name_or_path",
                     "nibble's reference is the base with this adapter, and LlamaFactory's is the "
                     "base alone");
    nb_list_free(&adapters);
}

/* -- Training -- */

static void carry_steps(nb_translation *t, bool is_text)
{
    bool packs = nb_json_get(t->job, "packing") ? nb_their_switch(t, "packing") : is_text;
    const char *packing_key = packs ? "packing" : NULL;
    nb_carry_batch(
        t, (nb_their_batch){
               .micro_batch = nb_their_number(t, "per_device_train_batch_size", 8),
               .accumulation = nb_their_number(t, "gradient_accumulation_steps", 1),
               .device_count = nb_their_number(t, "ray_num_workers", 1),
               .device_key = nb_json_get(t->job, "ray_num_workers") ? "ray_num_workers" : NULL,
               .packing_key = nb_their_switch(t, "neat_packing") ? "neat_packing" : packing_key,
               .key = "per_device_train_batch_size",
           });
    if (is_text && packs)
        nb_leave_out(
            t, NB_CHANGES, "stage",
            "nibble cuts a text at max-length, where LlamaFactory makes more examples of it");
    nb_carry_length_and_schedule(t, "lr_scheduler_type", "linear");
    if (!nb_carry_warmup(t)) {
        nb_set_option(t, "warmup-steps", "warmup_steps", "0");
        nb_explain_option(t, "warmup-steps", "LlamaFactory's default");
    }
    /* As in transformers, evaluating by steps without a number means whenever a line is logged. */
    const char *strategy = nb_json_text(t->job, "eval_strategy");
    bool follows_log =
        strategy && strcmp(strategy, "steps") == 0 && !nb_json_get(t->job, "eval_steps");
    const char *key = follows_log ? "logging_steps" : "eval_steps";
    nb_carry_evaluation(t, "val_size", key, nb_their_number(t, key, follows_log ? 500 : 0),
                        "early_stopping_steps");
    nb_carry_interval(t, "save-steps", "save_steps", nb_their_number(t, "save_steps", 0));
}

static void carry_dpo_loss(nb_translation *t, bool is_dpo)
{
    const char *loss = nb_their_text(t, t->job, "pref_loss");
    if (loss)
        nb_set_option(t, "dpo-loss", "pref_loss", "%s", loss);
    double weight = nb_their_number(t, "pref_ftx", 0);
    if (weight > 0)
        nb_set_option(t, "sft-weight", "pref_ftx", "%.15g", weight);
    if (weight > 0 && is_dpo)
        nb_leave_out(
            t, NB_CHANGES, "pref_ftx",
            "nibble's supervised term is a mean over tokens, and LlamaFactory's over answers");
}

void nb_translate_llamafactory(nb_translation *t)
{
    const char *stage = nb_their_text(t, t->job, "stage");
    stage = stage ? stage : "sft";
    bool is_dpo = strcmp(stage, "dpo") == 0, is_text = strcmp(stage, "pt") == 0;
    bool trains = nb_json_get(t->job, "do_train")
                      ? nb_their_switch(t, "do_train")
                      : nb_json_get(t->job, "dataset") && !nb_json_get(t->job, "do_predict");
    if (!trains)
        nb_leave_out(t, NB_REFUSED, "do_train",
                     "this file trains nothing; nibble merge, eval and generate need no job file");
    if (nb_choice_find("sft|pt|dpo", stage) < 0)
        nb_leave_out(t, NB_REFUSED, "stage", "nibble has no %s, only sft, pt and dpo", stage);

    const char *kind = nb_their_text(t, t->job, "finetuning_type");
    if (kind && strcmp(kind, "lora") != 0)
        nb_leave_out(t, NB_REFUSED, "finetuning_type",
                     "nibble has no %s finetuning, only LoRA; set lora, with a learning_rate such "
                     "as 1e-4",
                     kind);

    nb_apply_rules(t, t->job, "", rules);
    carry_data(t, is_text);
    carry_adapter(t, is_dpo);
    carry_steps(t, is_text);
    carry_dpo_loss(t, is_dpo);
    nb_set_objective(t, "stage", is_dpo);
}
