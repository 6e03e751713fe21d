# A sweep as a KubeRay job. This file has not been run on Kubernetes.
#
# Usage: kubectl apply -f kuberay_job.yaml
# The image needs ray[default], tune-headroom and your script. Every pod must reach the sweep's
# storage_path: here a ReadWriteMany volume at /results, though a bucket will do.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  entrypoint: python /app/sweep.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      # No trial runs beside the driver, where a kill would end the whole sweep.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image your-registry/your-image:tag
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts: &mounts
                - {name: results, mountPath: /results}
          volumes: &volumes
            - {name: results, persistentVolumeClaim: {claimName: sweep-results}}
    workerGroupSpecs:
      - groupName: trials
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                # The sweep finds the container's limit by itself, and its summary says what to ask
                # for next time. It cannot see a limit on the pod alone.
                resources:
                  limits: {cpu: 8, memory: 32Gi}
                volumeMounts: *mounts
            volumes: *volumes
