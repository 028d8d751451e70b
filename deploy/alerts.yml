# After a change: promtool test rules deploy/alerts_test.yml
groups:
  - name: ballast
    rules:
      # The scale is 1 outside fp16, so only overflows make a low one news.
      - alert: BallastLossScaleCollapsing
        expr: |
          (
            ballast_job_loss_scale <= max_over_time(ballast_job_loss_scale[30m]) / 256
            or ballast_job_loss_scale < 16
          )
          and increase(ballast_job_overflows_total[10m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The loss scale of {{ $labels.job_id }} has fallen to {{ $value }}."
          description: Small gradients may be lost. Lower the learning rate, or resume in bf16.

      - alert: BallastStepsSkipped
        expr: increase(ballast_job_skipped_steps_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} has given up batches without an update."
          description: "`ballast events` says which, and why."

      # The causes of the RESTART_LOOP event. Memory fallbacks and rollbacks end by themselves.
      - alert: BallastRestartLoop
        expr: |
          round(sum without (cause) (
            increase(ballast_job_restarts_total{cause=~"CRASH|HANG|NODE_LOST"}[1h])
          )) >= 5
          and ignoring (state) ballast_job_state{state=~"QUEUED|PREPARING|RUNNING|RECOVERING"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} has restarted {{ $value }} times in an hour."
          description: "`ballast show` names each cause and culprit. Drain a node that recurs."

      # No `for`: the series lasts only five minutes.
      - alert: BallastJobFailed
        expr: ballast_job_state{state="FAILED"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} has failed."
          description: "`ballast show` says why, and `ballast resume` continues it."

      # Agents allow a start or a save 20 minutes. Before step 1 there is no step time, hence `unless`.
      - alert: BallastJobStalled
        expr: |
          time() - ballast_job_last_progress_timestamp_seconds > 20 * 60
          unless time() - ballast_job_last_progress_timestamp_seconds < 10 * ballast_job_step_seconds
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_id }} has made no step for {{ $value | humanizeDuration }}."
          description: "`ballast show` says what it waits for."

      # Time queued or paused does not count, and a job may have no checkpoint yet.
      - alert: BallastCheckpointStale
        expr: |
          ballast_job_unsaved_steps > 0
          and time() - ballast_job_training_since_timestamp_seconds
            > 2 * ballast_job_checkpoint_interval_seconds + 10 * 60
          unless time() - ballast_job_last_checkpoint_timestamp_seconds
            <= 2 * ballast_job_checkpoint_interval_seconds + 10 * 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_id }} has missed two checkpoints; {{ $value }} steps are unsaved."
          description: The storage may be full or slow. See `ballast events`.

      # Sooner than that, since the server is told of a failure.
      - alert: BallastSafeStateOld
        expr: ballast_job_safe_state_age_seconds > 5 * 60 and ballast_job_save_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_id }} cannot save, and its newest safe state is {{ $value | humanizeDuration }} old."
          description: Losing one node would cost that much. `ballast show` says why the saves fail.

      # A node that shut down in good order is LEFT. The wait outlasts a restart of the server.
      - alert: BallastNodeLost
        expr: ballast_node_state{state="DISCONNECTED"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent of {{ $labels.node }} has vanished."
          description: Its jobs go on from copies or checkpoints, where there is room.

      # Without this one, a dead server would silence all the others. A target that has left
      # service discovery, as a deleted pod does, has no `up` at all.
      - alert: BallastServerDown
        expr: up{job="ballast"} == 0 or absent(up{job="ballast"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The server{{ with $labels.instance }} at {{ . }}{{ end }} cannot be scraped."
          description: Running jobs train on, but none is started or restarted.
