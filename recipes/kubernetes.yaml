# Two pods with two GPUs each: a pipeline of two lanes in each pod, as two replicas.
#
#     kubectl apply -f recipes/kubernetes.yaml
#
# Set `image` to where you pushed the Dockerfile's image. The claim `pipetrain` must exist and be
# ReadWriteMany. A pod that fails or is evicted comes back, and the run resumes from its checkpoint.
apiVersion: v1
kind: Service
metadata:
  name: pipetrain
spec:
  clusterIP: None  # It only gives each pod a name.
  publishNotReadyAddresses: true
  selector:
    job-name: pipetrain
---
# Ranks neither authenticate nor encrypt, so only the job's own pods may connect to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pipetrain
spec:
  podSelector:
    matchLabels:
      job-name: pipetrain
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: pipetrain
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pipetrain
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 24  # When one pod ends, the other fails.
  # An eviction is no failure. With this policy, a pod is also replaced only once it has saved.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      subdomain: pipetrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # Time to save. The image tells torchrun to wait as long.
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: train
          image: pipetrain:latest
          # `args` and not `command`, so that the image's entry point still passes signals on.
          # No --max-restarts: a torchrun that outlives the first pod cannot join its replacement.
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=pipetrain-0.pipetrain
            - -m
            - pipetrain
            - train
            - --config=multi30k
            - --pipeline-devices=0,1
            - --data-parallel=2
            - --save-interval-updates=1000
            - --keep-interval-updates=1
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: GLOO_SOCKET_IFNAME
              value: eth0
          resources:
            limits:
              nvidia.com/gpu: 2
          volumeMounts:
            - name: workspace
              mountPath: /workspace
            - name: shared-memory  # NCCL needs more than a container's 64 MB.
              mountPath: /dev/shm
      volumes:
        - name: workspace
          persistentVolumeClaim:
            claimName: pipetrain
        - name: shared-memory
          emptyDir:
            medium: Memory
