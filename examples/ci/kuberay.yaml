# Runs a suite on Kubernetes, on a Ray cluster that KubeRay starts for it and deletes afterwards.
#
#   kubectl apply -f kuberay.yaml && kubectl logs --follow job/matrixrun
#
# IMAGE has Ray, matrixrun and vLLM, and your project in /project. The volume claim `matrixrun-reports` must
# exist: each run writes a folder in it, named after its head pod. The job succeeds only if matrixrun exits 0.
apiVersion: v1
kind: ConfigMap
metadata:
  name: matrixrun-ray
data:
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: matrixrun
spec:
  # There are no workers at first, so `cluster.*` describes those that the autoscaler can add.
  entrypoint: >-
    matrixrun suite=example cluster.address=auto device=cuda
    cluster.gpus=4 cluster.cpus=32 cluster.memory=128GiB 'cluster.gpu_types=[H100,L4]'
    cluster.lease_timeout=20m budget=100m reports.dir=/run-folder/reports history=/shared/history.json
  runtimeEnvYAML: |
    working_dir: /project
  # This limit includes the cluster's start. `budget` ends the run before it does, with its reports written.
  activeDeadlineSeconds: 7200
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # A node without CPUs gets no cells.
      template:
        spec:
          containers:
            - name: ray-head
              image: IMAGE
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - name: POD_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: reports, mountPath: /shared}
                - {name: reports, mountPath: /run-folder, subPathExpr: $(POD_NAME)}
                # With this file in the home of the image's user, Ray asks no cloud metadata address.
                - name: ray-config
                  mountPath: /home/ray/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - name: reports
              persistentVolumeClaim: {claimName: matrixrun-reports}
            - name: ray-config
              configMap: {name: matrixrun-ray}
    workerGroupSpecs:
      # A group states its type, because the autoscaler must know it before a pod exists.
      # The node selectors use the labels of NVIDIA's GPU feature discovery: change them to your cluster's.
      - groupName: h100
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"accelerator_type:H100\": 1}"'
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
            containers: &workers
              - name: ray-worker
                image: IMAGE
                resources:
                  limits: {cpu: "32", memory: 144Gi, nvidia.com/gpu: "4"}
                securityContext:
                  capabilities: {add: [SYS_PTRACE]}  # py-spy needs it to save the stacks of a hang.
      - groupName: l4
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"accelerator_type:L4\": 1}"'
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
            containers: *workers
