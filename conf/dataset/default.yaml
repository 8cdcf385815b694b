_target_: datapipe.Dataset
reader: ${..reader}
transforms: ${oc.select:..transforms,null} # on each sample, in the workers
batch_transforms: ${oc.select:..batch_transforms,null} # on each batch, on the device
device: auto
pin_memory: null
