"""Every private name of Ray's that a sweep needs, by the module or class that must have it."""

NEEDED = {
    "ray.tune.execution.tune_controller:TuneController": """
        _actor_failed _actor_manager _actor_started _actor_stopped _actor_to_trial
        _cached_trial_decisions _callbacks _checkpoint_trial_if_needed _cleanup_cached_actors
        _cleanup_trials _iteration _live_trials _mark_trial_to_checkpoint _maybe_add_actors
        _maybe_cache_trial_actor _maybe_update_trial_queue _metric _paused_trials _pending_trials
        _pending_trials_list _placeholder_resolvers _process_trial_result _process_trial_save
        _queue_decision _queued_trial_decisions _remove_actor _resetting_trials _resumed
        _reuse_actors _schedule_trial_reset _schedule_trial_save _schedule_trial_stop
        _schedule_trial_task _scheduler_alg _search_alg _session_str _set_trial_status
        _started_actors _stopping_actors _storage _trial_task_failure _trial_to_actor
        _trials _unstage_trial_with_resources _update_trial_queue _used_resources_string _wrapped
        resume save_to_dir""",
    "ray.air.execution._internal.actor_manager:RayActorManager": """
        _actor_task_failed _live_actors_to_ray_actors_resources add_actor clear_actor_task_futures
        is_actor_started remove_actor""",
    "ray.air._internal.json": "SafeFallbackEncoder",
    "ray.air.constants": "EXPR_PROGRESS_FILE EXPR_RESULT_FILE TIME_THIS_ITER_S TRAINING_ITERATION",
    "ray.cloudpickle.cloudpickle": "_extract_code_globals _should_pickle_by_reference",
    "ray.core.generated.gcs_pb2": "ActorTableData PlacementGroupTableData",
    "ray.experimental": "get_local_object_locations",
    "ray.experimental.internal_kv": "_internal_kv_get",
    "ray._private.dict": "flatten_dict unflatten_dict unflatten_list_dict",
    "ray._private.ray_constants": "FUNCTION_SIZE_ERROR_THRESHOLD FUNCTION_SIZE_WARN_THRESHOLD",
    "ray._private.state:GlobalState": """
        _gen_placement_group_info actor_table
        available_resources_per_node get_system_config job_table""",
    "ray._private.worker": "_global_node global_worker print_to_stdstream",
    "ray.train._internal.checkpoint_manager:_CheckpointManager": """
        _checkpoint_results _latest_checkpoint_result""",
    "ray.train._internal.session:_TrainSession": """
        continue_lock ignore_report loaded_checkpoint stop_event training_thread""",
    "ray.train._internal.session": "_FutureTrainingResult get_session",
    "ray.train._internal.storage": "_delete_fs_path",
    "ray.tune.execution.class_cache": "DEFAULT_ENV_VARS ENV_VARS_TO_PROPAGATE",
    "ray.tune.execution.experiment_state": "_find_newest_experiment_checkpoint",
    "ray.tune.execution.placement_groups:PlacementGroupFactory": "_args _kwargs",
    "ray.tune.experiment.trial": "_get_trainable_kwargs _Location",
    "ray.tune.experiment.trial:Trial": "_default_result_or_future",
    "ray.tune.impl.tuner_internal:TunerInternal": "_tune_config",
    "ray.tune.logger:CSVLoggerCallback": """
        _restore_from_remote _setup_trial _trial_csv _trial_files
    """,
    "ray.tune.registry": "_global_registry _make_key _ParameterRegistry",
    "ray.tune.result": """
        AUTO_RESULT_KEYS DEBUG_METRICS DONE RESULT_DUPLICATE SHOULD_CHECKPOINT TIME_TOTAL_S
        TIMESTEPS_TOTAL""",
    "ray.tune.schedulers:AsyncHyperBandScheduler": "_max_t _time_attr",
    "ray.tune.schedulers:HyperBandScheduler": "_max_t_attr _process_bracket _trial_info",
    "ray.tune.schedulers:PopulationBasedTraining": "_next_perturbation_sync _synch _trial_state",
    "ray.tune.schedulers.util": "_set_search_properties_backwards_compatible",
    "ray.tune.search:ConcurrencyLimiter": "_limit_concurrency _set_searcher_max_concurrency",
    "ray.tune.search:Repeater": "_trial_id_to_group",
    "ray.tune:Trainable": "_iteration _iterations_since_restore _restored _time_total",
    "ray.tune:Tuner": "_is_ray_client _local_tuner",
}

NEEDED_IF_IMPORTED = {
    "ray._private.workers.default_worker": "",
    "ray.tune.search.bayesopt.bayesopt_search:BayesOptSearch": "_live_trial_mapping _space",
    "ray.tune.search.hyperopt.hyperopt_search:HyperOptSearch": """
        _convert_categories_to_indices _hpopt_trials _live_trial_mapping""",
    "ray.tune.search.nevergrad.nevergrad_search:NevergradSearch": """
        _live_trial_mapping _nevergrad_opt _parameters""",
    "ray.tune.search.optuna.optuna_search:OptunaSearch": "_completed_trials _ot_study _ot_trials",
}
"""These are slow to import, and a sweep that uses one has done so already."""
