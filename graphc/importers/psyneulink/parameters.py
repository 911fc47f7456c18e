"""Which of PsyNeuLink's parameters the importer handles. Any other must have its default."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import psyneulink as pnl
from psyneulink.core.globals.parameters import ParameterAlias

from graphc.importers.psyneulink.components import Component, Settings

_READ: dict[type, str] = {
    pnl.AutodiffComposition: """enable_learning learning_rate loss_spec minibatch_size
        optimizations_per_minibatch targets""",
    pnl.Mechanism: """execute_until_finished function input_ports is_finished_flag
        max_executions_before_finished output_ports""",
    pnl.TransferMechanism: """clip initial_value integration_rate integrator_function
        integrator_mode noise termination_comparison_op termination_measure
        termination_threshold""",
    pnl.RecurrentTransferMechanism: """auto combination_function has_recurrent_input_port hetero
        matrix recurrent_projection""",
    pnl.LCAMechanism: "competition time_step_size",
    pnl.IntegratorMechanism: "reset",
    pnl.LCControlMechanism: "base_level_gain scaling_factor_gain",
    pnl.Port: "function projections",
    pnl.InputPort: "combine default_input internal_only shadow_inputs",
    pnl.ModulatorySignal: "modulation transfer_function",
    pnl.Projection: "function",
    pnl.MappingProjection: "learnable learning_rate matrix",
    pnl.AutoAssociativeProjection: "auto hetero",
    pnl.MatrixTransform: "matrix",
    # A memory hands its own parameters to its parts, which are what runs, and what is read.
    pnl.EMComposition: """concatenate_queries field_names field_weights learn_field_weights memory
        memory_capacity memory_decay_rate memory_template normalize_field_weights normalize_memories
        scores_metric softmax_choice softmax_gain softmax_threshold storage_prob
        store_on_optimization target_fields""",
    pnl.MatrixMemory: """decay_rate memory normalize_memories scores_function scores_function_matrix
        scores_metric storage_prob store""",
    pnl.UserDefinedFunction: "gain",
}
"""Carried over, or checked by a rule of their own. A function's rule names those that it reads."""

_WITHOUT_EFFECT: dict[type, str] = {
    pnl.Component: """execute_until_finished execution_count has_initializers is_finished_flag
        max_executions_before_finished num_executions num_executions_before_finished random_state
        seed value variable""",
    pnl.Function: "changes_shape enable_output_type_conversion output_type range",
    pnl.StatefulFunction: "initializer previous_value",
    pnl.SoftMax: "one_hot_function",
    pnl.Stability: "metric normalize",
    pnl.DriftDiffusionAnalytical: "bias",
    pnl.DualAdaptiveIntegrator: "long_term_logistic noise rate short_term_logistic",
    pnl.FitzHughNagumoIntegrator: "noise rate",
    pnl.Mechanism: "input_labels_dict input_port_variables output_labels_dict",
    pnl.TransferMechanism: """integrator_function_value on_resume_integrator_mode
        termination_measure_value""",
    pnl.RecurrentTransferMechanism: """enable_learning learning_condition learning_function
        learning_rate""",
    pnl.DDM: "input_format",
    pnl.ComparatorMechanism: "sample target",
    pnl.ControlMechanism: """combine_costs compute_net_outcome compute_reconfiguration_cost
        control_allocation control_signal_costs costs modulation monitor_for_control net_outcome
        objective_mechanism outcome outcome_input_ports outcome_input_ports_option
        reconfiguration_cost simulation_ids""",
    pnl.LCControlMechanism: "modulated_mechanisms",
    pnl.Port: "require_projection_in_composition",
    pnl.InputPort: "exponent weight",
    pnl.ControlSignal: """adjustment_cost adjustment_cost_function allocation_samples
        combine_costs_function cost cost_options duration_cost duration_cost_function intensity_cost
        intensity_cost_function""",
    pnl.TransferWithCosts: " ".join(x.name for x in pnl.TransferWithCosts.parameters),
    pnl.Composition: """enable_learning input_specification learning_rate learning_results
        minibatch_size optimizations_per_minibatch results retain_old_simulation_data
        simulation_results""",
    pnl.AutodiffComposition: """device pytorch_representation retain_torch_losses
        retain_torch_sample_values retain_torch_targets synch_node_values_with_torch
        synch_node_variables_with_torch synch_projection_matrices_with_torch
        synch_results_with_torch trial_losses""",
    pnl.EMComposition: "differentiable_storage",
}
"""Records of past runs, settings that were spent in construction, and those that count only
together with something that is refused, as costs do with an optimizing controller."""


def _names(table: dict[type, str], part: Component) -> list[str]:
    return [name for kind, row in table.items() if isinstance(part, kind) for name in row.split()]


def read_from(part: Component) -> list[str]:
    return _names(_READ, part)


def unhandled(part: Component, settings: Settings, expected: Any, read: list[str]) -> Iterator[str]:
    """Describes each parameter that counts, is not `read`, and differs from that of `expected`."""
    handled = [*read, *_names(_WITHOUT_EFFECT, part)]
    for parameter in part.parameters:
        name = parameter.name
        if not isinstance(parameter, ParameterAlias) and name not in handled:
            value, wanted = (
                settings.get(part, name),
                getattr(expected, name, parameter.default_value),
            )
            if not is_same(value, wanted):
                yield f"`{name}` is {value}, and only {wanted} is supported"


def is_same(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(np.all(np.asarray(a, object) == np.asarray(b, object)))
    except ValueError:  # their shapes differ
        return False
