# Four pods with a GPU each. It needs Kubernetes 1.31 or later. Set `image`, and then:
#
#   flockstep credentials credentials
#   kubectl create secret generic train --from-file=credentials
#   kubectl apply -f deploy/kubernetes.yaml
#
# The pods find the scheduler at `train-0.train`, so the Service and `subdomain` must have the
# Job's name.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
  ports:
    - name: scheduler
      port: 27400
---
# The run directory. Only pod 0 needs it, but the pods of a Job all have the same volumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  # A new pod 0 cannot take the run directory's lock until the old one has ended.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Bad settings or credentials.
      - action: FailJob
        onExitCodes: { containerName: train, operator: In, values: [2] }
      # Stopped by a signal, and ready to resume.
      - action: Ignore
        onExitCodes: { containerName: train, operator: In, values: [75] }
      - action: Ignore
        onPodConditions:
          - { type: DisruptionTarget, status: "True" }
  # The run is over when its scheduler says so, even if a pod is still waiting for a node.
  successPolicy:
    rules:
      - succeededIndexes: "0"
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: train
          image: registry.example.com/flockstep:latest
          args:
            - launch
            - --python=examples/spirals.py:workload
            - --steps=1000
            - --workers=4
            - --device=auto
            - --run-dir=/runs/train
            - --credentials=/credentials
            # NCCL is the fast way between GPUs, but it has no TLS. Make this true if you trust the
            # network between the pods. While it is false, gradients go through host memory.
            - --exchange-without-tls=false
            # Long enough for another pod to get a node and pull the image.
            - --join-timeout=30m
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: credentials, mountPath: /credentials, readOnly: true }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: train }
        - name: credentials
          secret: { secretName: train, defaultMode: 288 } # 0440
