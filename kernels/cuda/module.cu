/* The module's one exported symbol. */
#include "NB_CUDA_INTERFACE.h"
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/delta/operations.cuh"
#include "kernels/cuda/experts/operations.cuh"
#include "kernels/cuda/products/operations.cuh"
#include "kernels/cuda/rows/operations.cuh"
#include "kernels/cuda/runtime/operations.cuh"

namespace nb
{
namespace
{

bool supports(const nb_kernel_limits &limits, nb_error *err)
{
    if (limits.head_count > 0 && !nb_cuda_check_head_size(limits.head_size, err))
        return false;
    if (limits.hidden_size % VECTOR_VALUES != 0)
        return nb_fail(err,
                       "the model has a width of %lld, but on a GPU each must be a multiple of %d; "
                       "use --device cpu",
                       static_cast<long long>(limits.hidden_size), VECTOR_VALUES);
    return check_delta_heads(limits.delta, err) && check_experts(limits, err);
}

nb_stream *supported_stream_open(nb_device *device, const nb_kernel_limits *limits, nb_error *err)
{
    return supports(*limits, err) ? stream_open(device, limits, err) : nullptr;
}

const nb_fusions fusion_table = {
    .norm_linear = norm_linear,
    .glu_linear = glu_linear,
    .mlp = mlp,
    .rope_attention = nb_cuda_rope_attention,
    .norm_linear_backward = norm_linear_backward,
    .glu_linear_backward = glu_linear_backward,
    .rope_attention_backward = nb_cuda_rope_attention_backward,
};

const nb_preparation preparation = {nb_cuda_prepared_bytes, nb_cuda_decoded_bytes, prepare_base,
                                    prepare_adapter};
const nb_preparation fp8_preparation = {nb_cuda_prepared_bytes, nb_cuda_decoded_fp8_bytes,
                                        prepare_base, prepare_adapter};

const nb_kernels kernel_table = {
    .device_open = device_open,
    .device_close = device_close,
    .device_kind = device_kind,
    .allocate = allocate,
    .release = release,
    .place = place,
    .unplace = unplace,
    .pin = pin,
    .unpin = unpin,
    .connect = connect,
    .copy_stream_open = copy_stream_open,
    .stream_close = stream_close,
    .synchronize = synchronize,
    .event_open = event_open,
    .event_close = event_close,
    .record = record,
    .wait = wait,
    .wait_on_host = wait_on_host,
    .has_passed = has_passed,
    .fetch = fetch,
    .upload = upload,
    .download = download,

    .activation_dtype = NB_BF16,
    .loss_chunk_rows = NB_CUDA_LOSS_CHUNK_ROWS,
    .spare_cols = NB_CUDA_SPARE_COLS,
    .skew_bytes = 0,
    .delta_state_period = 1,
    .multiplies_in_fp8 = false,
    .fusions = &fusion_table,
    .preparation = &preparation,
    .measure_peak_flops = measure_peak_flops,
    .scratch_bytes = nb_cuda_scratch_bytes,
    .stream_open = supported_stream_open,
    .zero = zero,
    .copy = copy,
    .embed = embed,
    .gather_rows = gather_rows,
    .gather_rows_backward = gather_rows_backward,
    .scatter_rows = scatter_rows,
    .move_rows = move_rows,
    .add_to_rows = add_to_rows,
    .swap_cols = swap_cols,
    .scale = scale,
    .scale_rows = scale_rows,
    .add = add,
    .unzip_heads = unzip_heads,
    .zip_heads = zip_heads,
    .rms_norm = rms_norm,
    .rms_norm_backward = rms_norm_backward,
    .linear = linear,
    .linear_backward = linear_backward,
    .multiply = multiply_tensors,
    .drop = drop,
    .dora_scales = dora_scales,
    .dora = dora,
    .dora_backward = dora_backward,
    .rope = rope,
    .rope_backward = rope_backward,
    .attention = nb_cuda_attention,
    .attend_to_caches = nb_cuda_attend_to_caches,
    .attention_backward = nb_cuda_attention_backward,
    .convolve = convolve,
    .convolve_backward = convolve_backward,
    .delta_rule = delta_rule,
    .delta_rule_backward = delta_rule_backward,
    .glu = glu,
    .glu_backward = glu_backward,
    .route = route,
    .route_backward = route_backward,
    .experts = experts,
    .experts_backward = experts_backward,
    .add_gated = add_gated,
    .add_gated_backward = add_gated_backward,
    .head_loss = head_loss,
    .cross_entropy = cross_entropy,
    .sample = sample,
    .accumulate = accumulate,
};

/* The LoRA stays in bf16, so it cannot be folded into the base's products. */
const nb_kernels fp8_kernel_table = [] {
    nb_kernels table = kernel_table;
    table.spare_cols = 0;
    table.multiplies_in_fp8 = true;
    table.preparation = &fp8_preparation;
    table.device_open = fp8_device_open;
    table.scratch_bytes = nb_cuda_fp8_scratch_bytes;
    return table;
}();

const nb_collectives collective_table = {
    .open = group_open,
    .close = group_close,
    .broadcast = broadcast,
    .reduce = reduce,
};

const nb_cuda_module cuda_module = {
    .version = NB_CUDA_MODULE_VERSION,
    .interface = NB_CUDA_INTERFACE,
    .is_emulated = IS_EMULATED,
    .count_devices = count_devices,
    .free_bytes = free_bytes,
    .card_id = card_id,
    .kernels = &kernel_table,
    .fp8_kernels = &fp8_kernel_table,
    .collectives = &collective_table,
};

} // namespace
} // namespace nb

extern "C" __attribute__((visibility("default"))) const nb_cuda_module *nb_cuda_module_entry(void)
{
    /* Now rather than when NCCL starts, by which time other threads may read the environment. */
    nb::set_nccl_defaults();
    return &nb::cuda_module;
}
