/* The forward pass and the other bf16 products in one CPU variant. See kernels.h for each. */
#ifndef QUENCH_KERNELS_CPU_FORWARD_H
#define QUENCH_KERNELS_CPU_FORWARD_H

#include "kernels/cpu/cpu.h"

void VARIANT(cpu_convert)(struct device *device, const struct convert_op *op);
void VARIANT(cpu_matmul)(struct device *device, const struct matmul_op *op);
void VARIANT(cpu_round_inputs)(struct device *device, const struct round_inputs_op *op);
void VARIANT(cpu_row_peaks)(struct device *device, const struct row_peaks_op *op);
void VARIANT(cpu_norm)(struct device *device, const struct norm_op *op);
void VARIANT(cpu_rope)(struct device *device, const struct rope_op *op);
void VARIANT(cpu_attention)(struct device *device, const struct attention_op *op);
void VARIANT(cpu_convolve)(struct device *device, const struct convolve_op *op);
void VARIANT(cpu_delta_rule)(struct device *device, const struct delta_rule_op *op);
void VARIANT(cpu_layer_norm)(struct device *device, const struct layer_norm_op *op);
void VARIANT(cpu_pool)(struct device *device, const struct pool_op *op);
void VARIANT(cpu_select)(struct device *device, const struct select_op *op);
void VARIANT(cpu_sparse_attention)(struct device *device, const struct sparse_attention_op *sparse);
void VARIANT(cpu_mix)(struct device *device, const struct mix_op *op);
void VARIANT(cpu_hyper_weights)(struct device *device, const struct hyper_weights_op *op);
void VARIANT(cpu_agreement)(struct device *device, const struct agreement_op *op);
void VARIANT(cpu_depth_attention)(struct device *device, const struct depth_attention_op *op);
void VARIANT(scan_by_token)(struct device *device, const struct delta_rule_op *op);
void VARIANT(cpu_gated)(struct device *device, const struct gated_op *op);
void VARIANT(cpu_gather)(struct device *device, const struct gather_op *op);
void VARIANT(cpu_combine)(struct device *device, const struct combine_op *op);
void VARIANT(cpu_route)(struct device *device, const struct route_op *op);
void VARIANT(cpu_decode)(struct device *device, const struct decode_op *op);
void VARIANT(cpu_difference)(struct device *device, const struct difference_op *op);
void VARIANT(cpu_row_dot)(struct device *device, const struct row_dot_op *op);
void VARIANT(cpu_column_squares)(struct device *device, const struct column_squares_op *op);
void VARIANT(cpu_score)(struct device *device, const struct score_op *op);
void VARIANT(cpu_gram)(struct device *device, const struct gram_op *op);
void VARIANT(cpu_cross)(struct device *device, const struct cross_op *op);
void VARIANT(cpu_energy)(struct device *device, const struct energy_op *op);

/* In bytes. The others take none. */
int64_t VARIANT(matmul_workspace)(int threads);
int64_t VARIANT(attention_workspace)(int64_t head_size, int64_t value_size, int threads);
int64_t VARIANT(delta_rule_workspace)(int64_t key_size, int64_t state_width, int threads);
int64_t VARIANT(scan_workspace)(int64_t key_size, int64_t state_width, int threads);
int64_t VARIANT(select_workspace)(int64_t size, int64_t longest, int threads);
int64_t VARIANT(products_workspace)(const struct workload *workload, int threads);
int64_t VARIANT(gram_workspace)(int64_t width);
int64_t VARIANT(energy_workspace)(int64_t width);
int64_t VARIANT(cross_workspace)(int64_t both_widths);

#endif
