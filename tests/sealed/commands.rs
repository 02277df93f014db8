//! The commands that need no ublk, on the host.

use super::*;

fn disk(host: &Host, line: &str) -> (bool, String) {
    let tool = Path::new(BINARY).with_file_name("gangway-guest");
    let script = format!("{} disk {line}", tool.display());
    let output =
        command("bash", "-c").arg(script).current_dir(host.directory.path()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn no_key_and_no_data_is_overwritten_unasked_and_the_poll_mode_driver_sees_the_same_disk() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,direct=off");
    let expect = |line: &str, is_success: bool, words: &str| {
        let (succeeded, output) = disk(&host, line);
        assert!(succeeded == is_success && output.contains(words), "{line}: {output}");
    };
    expect("format disk.sock --key key", false, "it holds data");
    expect("format disk.sock --key missing/key --force", false, "cannot write the key file");
    assert!(fs::read(host.path("disk.img")).unwrap() == image() && !host.path("key").exists());
    expect("format disk.sock --key /dev/stdout --force | cat >piped", true, "can roll back");
    expect("verify disk.sock --key <(cat piped)", true, "all 0 blocks");
    expect(
        r"status disk.img --key <(printf '\xef\xbb\xbf'; sed 's/$/\r/' piped)",
        true,
        "witness: none",
    );
    expect("status disk.img --key /dev/zero", false, "too long for a key file");

    File::create(host.path("blank.img")).unwrap().set_len(IMAGE_LEN as u64).unwrap();
    expect("format blank.img --key piped", false, "may be the only key");
    expect("verify blank.img --key piped", false, "not a sealed disk");
    expect("format blank.img --key key", true, "now holds a sealed disk");
    expect("verify disk.img --key key", false, "the key is for another disk");
    assert_eq!(run(command("stat", "--format %a").arg(host.path("key"))), "600");
}
