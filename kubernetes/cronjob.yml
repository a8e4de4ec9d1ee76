# Runs a night at 05:00 UTC, with builders in pods. Apply role.yml first, and change the image to your own.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 5 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 82800 # 23 hours; a Job that never ended would make Forbid skip every later night
      template:
        spec:
          serviceAccountName: nightly
          restartPolicy: Never
          terminationGracePeriodSeconds: 120 # time to cancel the checks and store the record
          imagePullSecrets: [{ name: registry-login }]
          containers:
            - name: nightly
              image: registry.example.com/nightly:0.3.0 # from the Dockerfile beside this file
              command: [sh, -ec]
              args:
                - |
                  docker buildx create --use --name nightly --node nightly-builder --driver kubernetes \
                    --driver-opt "$BUILDERS"
                  exec nightly build
              env:
                # The pods outlive the night, and so stay warm. After a change, delete the deployment nightly-builder.
                - { name: BUILDERS, value: "replicas=2,requests.cpu=32,requests.memory=128Gi" }
                - { name: DOCKER_CONFIG, value: /login }
                - { name: BUILDX_CONFIG, value: /tmp/buildx }
              volumeMounts:
                - { name: login, mountPath: /login, readOnly: true }
          volumes:
            - name: login
              secret:
                secretName: registry-login
                items: [{ key: .dockerconfigjson, path: config.json }]
---
# What buildx needs besides role.yml to start the builders.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nightly-builders
rules:
  - { apiGroups: [apps], resources: [deployments], verbs: [get, create] }
  - { apiGroups: [""], resources: [configmaps], verbs: [get, create, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nightly-builders
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: nightly-builders }
subjects:
  - { kind: ServiceAccount, name: nightly }
