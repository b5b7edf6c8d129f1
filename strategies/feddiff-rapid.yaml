# RAPID: fine-tune a public denoiser's late steps, and retrieve the others. It needs a bundle:
#   fedgen pretrain PUBLIC-IMAGES --out bundles/public
#   fedgen run strategies/feddiff-rapid.yaml public.bundle=bundles/public
strategy: feddiff
prior: {enabled: false}
public: {bundle: bundles/public, retrieval: true, steer: true, tune: adapters, key_step: 0.8, value_step: 0.2}
