pub fn run() -> anyhow::Result<()> {
    Ok(())
}
pub fn bench(_: &[&str]) -> anyhow::Result<()> {
    Ok(())
}
