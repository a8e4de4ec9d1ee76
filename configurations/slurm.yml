# Runs the checks as batch jobs, in Apptainer. The nodes must share the state folder. Give it after the recipe:
#     extends: [source, slurm]

lanes:
  default:
    slurm: { options: [--cpus-per-task=4, --mem=16G] }
  gpu:
    # Add your --partition and --account, and `runtime: pyxis` if the cluster has that.
    slurm: { options: [--cpus-per-task=16, --mem=64G] }
