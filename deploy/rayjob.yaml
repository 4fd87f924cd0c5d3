# One run on Kubernetes, under the KubeRay operator. Set `image` to where you have pushed the Dockerfile's image, then:
#
#   kubectl apply --filename deploy/rayjob.yaml
#
# For a mirror in place of the volume, add `--mirror s3://BUCKET/rainbow` to the entrypoint, delete the claim, and put
# `emptyDir: {}` where the head mounts it. The head gets the store's keys from this secret:
#
#   kubectl create secret generic repertory-mirror --from-env-file=aws.env
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: repertory-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: repertory
spec:
  entrypoint: repertory train rainbow-minatar --actors 8 --address auto --out /runs/rainbow --resume
  # Each retry has a new Ray cluster and the same volume or mirror, so --resume continues the run.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "60"  # time for a stopped job to save
  rayClusterSpec:
    rayVersion: "2.61.0"  # that of the image
    authOptions:
      mode: token
    headGroupSpec:
      labels:
        repertory-actors: "no"
      rayStartParams: {}
      template:
        spec:
          securityContext:
            fsGroup: 1000  # lets the image's user write to the volume
            fsGroupChangePolicy: OnRootMismatch  # so that a later mount leaves the run's keys at mode 0600
          containers:
            - name: head
              image: &image repertory:latest
              envFrom:
                - secretRef: {name: repertory-mirror, optional: true}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim:
                claimName: repertory-runs
    workerGroupSpecs:
      - groupName: actors
        replicas: 2
        minReplicas: 0
        maxReplicas: 100
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: actors
                image: *image
                resources:
                  requests: {cpu: "4", memory: 4Gi}
                  limits: {memory: 4Gi}
