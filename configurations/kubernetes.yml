# Runs the checks as Jobs in the kubeconfig's current namespace. Give it after the recipe:
#     extends: [source, kubernetes]

lanes:
  default:
    kubernetes: { template: ../kubernetes/job.yml }
  gpu:
    kubernetes: { template: ../kubernetes/job.yml }
