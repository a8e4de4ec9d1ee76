# Runs the checks as Jobs in the kubeconfig's current namespace. Give it after nightly.yml:
#     nightly build -c configurations/nightly.yml -c configurations/kubernetes.yml

lanes:
  default:
    kubernetes: { template: ../kubernetes/job.yml }
  gpu:
    kubernetes: { template: ../kubernetes/job.yml }
