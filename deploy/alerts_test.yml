# Each test holds series that must fire beside near misses that must not. Samples are a minute apart.
rule_files: [alerts.yml]
tests:
  - name: a scale that plunges or sits on the floor, but not one that hunts, nor bf16
    interval: 1m
    input_series:
      - {series: 'ballast_job_loss_scale{job_id="plunges"}', values: 65536x10 4096 128x30}
      - {series: 'ballast_job_overflows_total{job_id="plunges"}', values: 0x10 4 9x30}
      - {series: 'ballast_job_loss_scale{job_id="floor"}', values: 1x40}
      - {series: 'ballast_job_overflows_total{job_id="floor"}', values: 0x10 1+1x30}
      - {series: 'ballast_job_loss_scale{job_id="hunts"}', values: 65536x10 32768 16384x30}
      - {series: 'ballast_job_overflows_total{job_id="hunts"}', values: 0x10 1 2x30}
      - {series: 'ballast_job_loss_scale{job_id="resumed-in-bf16"}', values: 65536x10 1x30}
      - {series: 'ballast_job_overflows_total{job_id="resumed-in-bf16"}', values: 3x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: BallastLossScaleCollapsing, exp_alerts: []}
      - eval_time: 15m
        alertname: BallastLossScaleCollapsing
        exp_alerts:
          - exp_labels: {job_id: plunges, severity: warning}
            exp_annotations:
              summary: The loss scale of plunges has fallen to 128.
              description: &scale Small gradients may be lost. Lower the learning rate, or resume in bf16.
          - &floor
            exp_labels: {job_id: floor, severity: warning}
            exp_annotations: {summary: The loss scale of floor has fallen to 1., description: *scale}
      - {eval_time: 30m, alertname: BallastLossScaleCollapsing, exp_alerts: [*floor]}

  - name: a new skip, but not an old one
    interval: 1m
    input_series:
      - {series: 'ballast_job_skipped_steps_total{job_id="new"}', values: 0x10 1x30}
      - {series: 'ballast_job_skipped_steps_total{job_id="old"}', values: 7x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: BallastStepsSkipped, exp_alerts: []}
      - eval_time: 11m
        alertname: BallastStepsSkipped
        exp_alerts:
          - exp_labels: {job_id: new, severity: warning}
            exp_annotations:
              summary: new has given up batches without an update.
              description: "`ballast events` says which, and why."
      - {eval_time: 30m, alertname: BallastStepsSkipped, exp_alerts: []}

  - name: five faults of any mix, but not four, nor memory fallbacks, nor a job that has stopped
    interval: 1m
    input_series:
      - {series: 'ballast_job_restarts_total{job_id="five",cause="CRASH"}', values: 0x60 1 2 3x80}
      - {series: 'ballast_job_restarts_total{job_id="five",cause="HANG"}', values: 0x65 1 2x80}
      - {series: 'ballast_job_state{job_id="five",state="RUNNING"}', values: 1x140}
      - {series: 'ballast_job_restarts_total{job_id="four",cause="CRASH"}', values: 0x60 4x80}
      - {series: 'ballast_job_restarts_total{job_id="four",cause="OUT_OF_MEMORY"}', values: 0x60 6x80}
      - {series: 'ballast_job_state{job_id="four",state="RUNNING"}', values: 1x140}
      - {series: 'ballast_job_restarts_total{job_id="paused",cause="CRASH"}', values: 0x60 9x80}
      - {series: 'ballast_job_state{job_id="paused",state="PAUSED"}', values: 1x140}
    alert_rule_test:
      - {eval_time: 66m, alertname: BallastRestartLoop, exp_alerts: []}
      - eval_time: 67m
        alertname: BallastRestartLoop
        exp_alerts:
          - exp_labels: {job_id: five, severity: warning}
            exp_annotations:
              summary: five has restarted 5 times in an hour.
              description: "`ballast show` names each cause and culprit. Drain a node that recurs."
      - {eval_time: 130m, alertname: BallastRestartLoop, exp_alerts: []}

  - name: a failed job, but not a cancelled one
    interval: 1m
    input_series:
      - {series: 'ballast_job_state{job_id="fails",state="RUNNING"}', values: 1 1 stale}
      - {series: 'ballast_job_state{job_id="fails",state="FAILED"}', values: _ _ 1x4 stale}
      - {series: 'ballast_job_state{job_id="cancelled",state="CANCELLED"}', values: 1x4 stale}
    alert_rule_test:
      - {eval_time: 1m, alertname: BallastJobFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: BallastJobFailed
        exp_alerts:
          - exp_labels: {job_id: fails, state: FAILED, severity: warning}
            exp_annotations:
              summary: fails has failed.
              description: "`ballast show` says why, and `ballast resume` continues it."
      - {eval_time: 7m, alertname: BallastJobFailed, exp_alerts: []}

  - name: a job that stops stepping or never starts, but not a slow one, nor a paused one
    interval: 1m
    input_series:
      - {series: 'ballast_job_last_progress_timestamp_seconds{job_id="stops"}', values: 0+60x5 300x30}
      - {series: 'ballast_job_step_seconds{job_id="stops"}', values: 2x35}
      - {series: 'ballast_job_last_progress_timestamp_seconds{job_id="unstarted"}', values: 0x35}
      - {series: 'ballast_job_last_progress_timestamp_seconds{job_id="slow"}', values: 0x35}
      - {series: 'ballast_job_step_seconds{job_id="slow"}', values: 1800x35}
      - {series: 'ballast_job_last_progress_timestamp_seconds{job_id="healthy"}', values: 0+60x35}
      - {series: 'ballast_job_step_seconds{job_id="healthy"}', values: 2x35}
      - {series: 'ballast_job_last_progress_timestamp_seconds{job_id="paused"}', values: 0 stale}
      - {series: 'ballast_job_step_seconds{job_id="paused"}', values: 2x35}
    alert_rule_test:
      - {eval_time: 20m, alertname: BallastJobStalled, exp_alerts: []}
      - eval_time: 30m
        alertname: BallastJobStalled
        exp_alerts:
          - exp_labels: {job_id: stops, severity: critical}
            exp_annotations:
              summary: stops has made no step for 25m 0s.
              description: &stalled "`ballast show` says what it waits for."
          - exp_labels: {job_id: unstarted, severity: critical}
            exp_annotations: {summary: unstarted has made no step for 30m 0s., description: *stalled}

  - name: saves that stop or never begin, but not rare ones, nor after a pause, nor with all saved
    interval: 1m
    input_series:
      - {series: 'ballast_job_unsaved_steps{job_id="stops"}', values: 0+1x60}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="stops"}', values: 600x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="stops"}', values: 0x60}
      - {series: 'ballast_job_last_checkpoint_timestamp_seconds{job_id="stops"}', values: _x10 600x50}

      - {series: 'ballast_job_unsaved_steps{job_id="never"}', values: 0+1x60}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="never"}', values: 600x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="never"}', values: 0x60}

      - {series: 'ballast_job_unsaved_steps{job_id="healthy"}', values: 5x60}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="healthy"}', values: 600x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="healthy"}', values: 0x60}
      - {series: 'ballast_job_last_checkpoint_timestamp_seconds{job_id="healthy"}', values: 0+60x60}

      - {series: 'ballast_job_unsaved_steps{job_id="rare"}', values: 0+1x60}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="rare"}', values: 7200x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="rare"}', values: 0x60}

      - {series: 'ballast_job_unsaved_steps{job_id="resumed"}', values: 0x40 1+1x20}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="resumed"}', values: 600x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="resumed"}', values: _x40 2400x20}
      - {series: 'ballast_job_last_checkpoint_timestamp_seconds{job_id="resumed"}', values: 0x60}

      - {series: 'ballast_job_unsaved_steps{job_id="saved"}', values: 0x60}
      - {series: 'ballast_job_checkpoint_interval_seconds{job_id="saved"}', values: 600x60}
      - {series: 'ballast_job_training_since_timestamp_seconds{job_id="saved"}', values: 0x60}
      - {series: 'ballast_job_last_checkpoint_timestamp_seconds{job_id="saved"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: BallastCheckpointStale, exp_alerts: []}
      - eval_time: 50m
        alertname: BallastCheckpointStale
        exp_alerts:
          - exp_labels: {job_id: stops, severity: critical}
            exp_annotations:
              summary: stops has missed two checkpoints; 50 steps are unsaved.
              description: &stale The storage may be full or slow. See `ballast events`.
          - exp_labels: {job_id: never, severity: critical}
            exp_annotations:
              summary: never has missed two checkpoints; 50 steps are unsaved.
              description: *stale

  - name: saves that fail while work is at risk, but not while copies hold it, nor a long interval
    interval: 1m
    input_series:
      - {series: 'ballast_job_safe_state_age_seconds{job_id="exposed"}', values: 0+60x20}
      - {series: 'ballast_job_save_failing{job_id="exposed"}', values: 1x20}
      - {series: 'ballast_job_safe_state_age_seconds{job_id="copied"}', values: 2x20}
      - {series: 'ballast_job_save_failing{job_id="copied"}', values: 1x20}
      - {series: 'ballast_job_safe_state_age_seconds{job_id="rare"}', values: 0+60x20}
      - {series: 'ballast_job_save_failing{job_id="rare"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 6m, alertname: BallastSafeStateOld, exp_alerts: []}
      - eval_time: 10m
        alertname: BallastSafeStateOld
        exp_alerts:
          - exp_labels: {job_id: exposed, severity: critical}
            exp_annotations:
              summary: exposed cannot save, and its newest safe state is 10m 0s old.
              description: Losing one node would cost that much. `ballast show` says why the saves fail.

  - name: a node that vanishes, but not one that blinks, nor one that leaves
    interval: 1m
    input_series:
      - {series: 'ballast_node_state{node="gone",state="DISCONNECTED"}', values: 1x10}
      - {series: 'ballast_node_state{node="blinks",state="DISCONNECTED"}', values: _ _ 1 1 stale}
      - {series: 'ballast_node_state{node="leaves",state="LEFT"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: BallastNodeLost, exp_alerts: []}
      - eval_time: 3m
        alertname: BallastNodeLost
        exp_alerts:
          - exp_labels: {node: gone, state: DISCONNECTED, severity: warning}
            exp_annotations:
              summary: The agent of gone has vanished.
              description: Its jobs go on from copies or checkpoints, where there is room.

  - name: a server that stays down, but not one that restarts, nor another service
    interval: 1m
    input_series:
      - {series: 'up{job="ballast",instance="head:7471"}', values: 1 0 1 1 0x10}
      - {series: 'up{job="other",instance="head:9100"}', values: 0x14}
    alert_rule_test:
      - {eval_time: 1m, alertname: BallastServerDown, exp_alerts: []}
      - eval_time: 6m
        alertname: BallastServerDown
        exp_alerts:
          - exp_labels: {job: ballast, instance: "head:7471", severity: critical}
            exp_annotations:
              summary: The server at head:7471 cannot be scraped.
              description: Running jobs train on, but none is started or restarted.

  - name: a server whose target has vanished
    interval: 1m
    input_series:
      - {series: 'up{job="ballast",instance="head:7471"}', values: 1 1 stale}
    alert_rule_test:
      - {eval_time: 1m, alertname: BallastServerDown, exp_alerts: []}
      - eval_time: 5m
        alertname: BallastServerDown
        exp_alerts:
          - exp_labels: {job: ballast, severity: critical}
            exp_annotations:
              summary: The server cannot be scraped.
              description: Running jobs train on, but none is started or restarted.
