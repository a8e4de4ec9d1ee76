# What each check's Job starts from. Add your queue's labels, node selectors, volumes and RDMA resources here.
apiVersion: batch/v1
kind: Job
spec:
  template:
    spec:
      imagePullSecrets: [{ name: registry-login }]
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        # nightly fills in the image, the command and the GPUs.
        - name: check
          resources:
            requests: { cpu: 4, memory: 16Gi }
