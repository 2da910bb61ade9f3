use crate::Program;
pub fn machine_code(_: &Program) -> Result<Vec<u8>, String> {
    Ok(Vec::new())
}
