//! The decoder, on good frames cut anywhere and on random bytes, and the line between two threads.

use fastrand::Rng;
use serde_json::{Value, json};

use super::body::decode;
use super::frame::{Decoder, Frame, FrameWriter, Kind, Malformed};
use super::stream::Transport;

fn encode(kind: Kind, id: u32, method: &str, body: &Value) -> Vec<u8> {
    super::body::encode(kind, id, method, body).pieces().flatten().copied().collect()
}

fn feed(bytes: &[u8], limit: usize, random: &mut Rng) -> Result<Vec<Frame>, Malformed> {
    let (mut decoder, mut frames, mut rest) = (Decoder::new(limit), Vec::new(), bytes);
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(random.usize(1..=rest.len().min(5000)));
        decoder.room().extend_from_slice(piece);
        while let Some(frame) = decoder.next()? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

fn bodies(random: &mut Rng) -> Vec<Value> {
    let mut text = || ["\0", "é", "\"", "7"][random.usize(..4)].repeat([0, 1, 2, 20_000][random.usize(..4)]);
    (0..5).map(|_| json!({ "a": [text(), null], "b": text() })).collect()
}

#[test]
fn frames_arrive_whole_however_the_stream_is_cut() {
    let mut random = Rng::with_seed(6);
    for _ in 0..100 {
        let sent = bodies(&mut random);
        let stream: Vec<u8> = sent.iter().flat_map(|body| encode(Kind::Reply, 9, "m", body)).collect();
        let frames = feed(&stream, 1 << 20, &mut random).unwrap();
        assert_eq!(frames.iter().map(|frame| decode(frame).unwrap()).collect::<Vec<Value>>(), sent);
    }
}

#[test]
fn damaged_bytes_give_an_error_or_frames_no_larger_than_they_were() {
    let mut random = Rng::with_seed(7);
    for _ in 0..5000 {
        let mut stream = encode(Kind::Request, 1, "state.set", &json!({ "key": "\0", "value": [1, "\0x"] })).repeat(2);
        for _ in 0..random.usize(1..4) {
            let index = random.usize(..stream.len());
            stream[index] = random.u8(..);
        }
        for frame in feed(&stream, 1000, &mut random).unwrap_or_default() {
            assert!(frame.size() < stream.len());
            assert!(decode::<Value>(&frame).map_or(0, |value| value.to_string().len()) < 6 * stream.len());
        }
    }
}

#[test]
fn a_frame_over_the_limit_is_refused_from_its_first_bytes() {
    assert_eq!(feed(&[255; 4], 1000, &mut Rng::with_seed(8)), Err(Malformed::TooLarge(u32::MAX as usize)));
}

#[test]
fn a_long_string_cannot_be_used_twice() {
    let mut writer = FrameWriter::new(Kind::Reply, 1, "");
    writer.text(r#"["\u00000", "\u00000"]"#);
    let frames =
        feed(&writer.finish(vec!["long"]).pieces().collect::<Vec<_>>().concat(), 1000, &mut Rng::with_seed(9)).unwrap();
    decode::<Value>(&frames[0]).unwrap_err();
}

#[test]
fn a_line_keeps_its_order_whichever_way_each_piece_goes() {
    let (host, socket) = Transport::pair().unwrap();
    let (cell, mut random) = (Transport::accept(socket).unwrap(), Rng::with_seed(10));
    let sent: Vec<_> = (0..20_000).map(|n| json!([n, "x".repeat([0, 9, 90, 3000][random.usize(..4)])])).collect();
    let (mut decoder, mut received) = (Decoder::new(1 << 20), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| sent.iter().for_each(|body| _ = cell.send(&encode(Kind::Notice, 0, "", body)).unwrap()));
        while received.len() < sent.len() {
            match random.u8(..20) {
                0 => _ = host.receive(&mut decoder).unwrap(),
                1 => host.close_buffer(&mut decoder),
                _ => host.poll_buffer(&mut decoder),
            }
            received
                .extend(std::iter::from_fn(|| decoder.next().unwrap()).map(|frame| decode::<Value>(&frame).unwrap()));
        }
    });
    assert!(received == sent);
}

#[test]
fn a_short_message_to_a_watching_reader_needs_no_socket() {
    let (host, socket) = Transport::pair().unwrap();
    let (cell, mut decoder) = (Transport::accept(socket).unwrap(), Decoder::new(1000));
    host.poll_buffer(&mut decoder);
    cell.send(&encode(Kind::Reply, 7, "", &json!(1))).unwrap();
    host.close_buffer(&mut decoder);
    assert_eq!(decoder.next().unwrap().map(|frame| frame.id), Some(7));
}
