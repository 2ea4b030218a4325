# Four pods with a GPU each. It needs Kubernetes 1.31 or later. Set `image`, and then:
#
#   flockstep credentials credentials
#   kubectl create secret generic train --from-file=credentials
#   kubectl apply -f deploy/kubernetes.yaml
#
# Pod 0 starts the run, and the others find it at `train-0.train`, so the Service and `subdomain`
# must have the Job's name. After that any pod may be lost, and the rest train on.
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
# The run directory. All pods share it, so that any of them can take the scheduler's place.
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
  # Each pod may be lost this often. The delay before its replacement doubles from 10 s to 10 minutes,
  # and counted by index, one pod's losses do not hold up another's.
  backoffLimitPerIndex: 50
  # A pod on an unreachable node stays Terminating, and would never be replaced under `Failed`. A
  # podFailurePolicy forces that setting, so there is none.
  podReplacementPolicy: TerminatingOrFailed
  # A pod exits with 0 only when the run is finished, even if another is still waiting for a node.
  successPolicy:
    rules:
      - succeededCount: 1
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      # A lost node's pod is given up after this, and not after the usual five minutes.
      tolerations:
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 20 }
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 20 }
      # The state lives on in the pods of another node.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { batch.kubernetes.io/job-name: train }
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
            # A pod that finds no GPU fails.
            - --device=cuda
            - --run-dir=/runs/train
            - --credentials=/credentials
            # NCCL is the fast way between GPUs, but it has no TLS. Make this true if you trust the
            # network between the pods. While it is false, gradients go through host memory.
            - --exchange-without-tls=false
            # A pod may try to save twice within terminationGracePeriodSeconds.
            - --drain-timeout=55s
            # Long enough for another pod to get a node and pull the image.
            - --join-timeout=30m
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: credentials, mountPath: /credentials, readOnly: true }
            - { name: memory, mountPath: /dev/shm }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: train }
        - name: credentials
          secret: { secretName: train, defaultMode: 288 } # 0440
        # NCCL and loaders need more than the 64 MB that a container gets.
        - name: memory
          emptyDir: { medium: Memory }
