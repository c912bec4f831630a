//! From a kernel's text to a pipeline. Both the SPIR-V and the driver's own code are kept on disk.

use ash::vk;
use ggml_gpu::Source;
use ggml_gpu::disk_cache::CacheFile;
use ggml_gpu::driver::{Error, Result};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

use crate::Checked;
use crate::device::Device;

const PRELUDE: &str = include_str!("../../../../kernels/vulkan/prelude.glsl");

fn to_spirv(text: &str) -> std::result::Result<Vec<u8>, Box<dyn std::error::Error>> {
    let compiler = Compiler::acquire().ok_or("glslang did not start")?;
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_3, spirv_version: SpirvVersion::SPIRV1_5 };
    let source = ShaderSource::from(text);
    let options = CompilerOptions { target, ..Default::default() };
    let input = ShaderInput::new(&source, ShaderStage::Compute, &options, None::<&[(&str, Option<&str>)]>, None)?;
    Ok(bytemuck::cast_slice(&glslang::Shader::new(compiler, input).parse()?.compile()?).to_vec())
}

pub fn build(device: &Device, source: &Source) -> Result<vk::Pipeline> {
    let text = format!("#version 460\n#define PUSHED_BYTES {}\n{}", device.pushed_bytes, source.text(PRELUDE));
    let spirv = CacheFile::new(&text).read_or(|| to_spirv(&text));
    let spirv = spirv.map_err(|cause| Error::Other(format!("{} does not compile: {cause}", source.file)))?;
    let words: Vec<u32> = spirv.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
    let cache_file = CacheFile::new(&(text + &device.compiler));
    let known = cache_file.read();

    let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
    let mut stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE).name(c"main");
    stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
    if let Some(subgroup) = device.subgroup {
        size.required_subgroup_size = subgroup;
        stage = stage.push_next(&mut size);
    }
    let raw = &device.raw;
    // SAFETY: the words are glslang's, and the cache's bytes this driver's. Each object is destroyed after its use.
    unsafe {
        let module = raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None).checked()?;
        let cache = vk::PipelineCacheCreateInfo::default().initial_data(known.as_deref().unwrap_or_default());
        let cache = raw.create_pipeline_cache(&cache, None).unwrap_or_default();
        let info = vk::ComputePipelineCreateInfo::default().stage(stage.module(module)).layout(device.layout);
        let pipeline = raw.create_compute_pipelines(cache, &[info], None).map(|all| all[0]).map_err(|(_, code)| code);
        if known.is_none()
            && pipeline.is_ok()
            && cache != vk::PipelineCache::null()
            && let Ok(bytes) = raw.get_pipeline_cache_data(cache)
        {
            cache_file.write(&bytes);
        }
        raw.destroy_pipeline_cache(cache, None);
        raw.destroy_shader_module(module, None);
        pipeline.checked()
    }
}
