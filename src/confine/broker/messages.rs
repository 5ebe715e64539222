//! Sends a subprocess's messages: `sendto` with an address, `sendmsg` and `sendmmsg`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;

use super::caller::Caller;
use super::sockets::{Destination, SocketWaiter, read_address};
use super::syscall::{Buffer, Messages};
use super::{Broker, Reply, sys};

/// The most bytes that one call sends. A stream takes the rest in the next call, and no datagram is this long.
const MAX_DATA_SIZE: usize = 1 << 20;
const MAX_CONTROL_SIZE: usize = 16 << 10;
/// `UIO_MAXIOV`: the most buffers in a message, and the most messages in a call.
const MAX_VECTOR_LENGTH: u64 = 1024;
/// `SCM_MAX_FD`.
const MAX_DESCRIPTOR_COUNT: usize = 253;
const CONTROL_HEADER_SIZE: usize = size_of::<libc::cmsghdr>();

/// A message whose parts are still in the caller's memory.
struct Message {
    destination: Buffer,
    data: Vec<Buffer>,
    control: Buffer,
}

impl Message {
    /// Reads the `msghdr` at `header`.
    fn read(caller: &Caller, header: u64) -> nix::Result<Self> {
        let [name, name_length, vector, vector_length, control, control_length] = caller.read_words(header)?;
        if vector_length > MAX_VECTOR_LENGTH {
            return Err(Errno::EMSGSIZE);
        }
        let read_buffer = |index: u64| {
            let element = vector.wrapping_add(index * size_of::<libc::iovec>() as u64);
            caller.read_words(element).map(|[address, length]| Buffer { address, length: length as usize })
        };
        Ok(Self {
            destination: Buffer { address: name, length: if name == 0 { 0 } else { name_length as u32 as usize } },
            data: (0..vector_length).map(read_buffer).collect::<nix::Result<_>>()?,
            control: Buffer { address: control, length: control_length as usize },
        })
    }

    fn read_data(&self, caller: &Caller) -> nix::Result<Vec<u8>> {
        let mut data = Vec::new();
        for buffer in &self.data {
            let length = buffer.length.min(MAX_DATA_SIZE - data.len());
            data.extend(caller.read_bytes(buffer.address, length)?);
        }
        Ok(data)
    }
}

impl Broker {
    pub(super) fn send_messages(
        &self,
        caller: &Caller,
        number: RawFd,
        messages: Messages,
        flags: i32,
    ) -> nix::Result<Reply> {
        // The kernel would go on reading the host's buffer after it is freed.
        if flags & libc::MSG_ZEROCOPY != 0 {
            return Err(Errno::ENOBUFS);
        }
        let socket = self.copy_socket(caller, number)?;
        let send = |message: Message| -> nix::Result<usize> {
            let destination = match message.destination.length {
                0 => Destination::default(),
                _ => self.check_destination(caller, read_address(caller, message.destination)?)?,
            };
            socket.as_ref().map_or(Ok(0), |socket| send_message(caller, socket.as_fd(), &message, &destination, flags))
        };
        let value = match messages {
            Messages::Inline { data, destination } => {
                send(Message { destination, data: vec![data], control: Buffer { address: 0, length: 0 } })?
            }
            Messages::Single { header } => send(Message::read(caller, header)?)?,
            Messages::Multiple { headers, count } => {
                let mut sent_count = 0;
                for index in 0..u64::from(count).min(MAX_VECTOR_LENGTH) {
                    let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
                    let length_field = header.wrapping_add(size_of::<libc::msghdr>() as u64);
                    match Message::read(caller, header).and_then(send) {
                        Ok(length) => caller.write_bytes(length_field, &(length as u32).to_ne_bytes())?,
                        Err(_) if sent_count > 0 && socket.is_some() => break,
                        Err(errno) => return Err(errno),
                    }
                    sent_count += 1;
                }
                sent_count
            }
        };
        Ok(if socket.is_some() { Reply::Value(value as i64) } else { Reply::Continue })
    }
}

/// Sends `message`, and returns the count of bytes sent. On a blocking socket it waits to send them all.
fn send_message(
    caller: &Caller,
    socket: BorrowedFd,
    message: &Message,
    destination: &Destination,
    flags: i32,
) -> nix::Result<usize> {
    if message.control.length > MAX_CONTROL_SIZE {
        return Err(Errno::ENOBUFS);
    }
    let data = message.read_data(caller)?;
    let mut control = caller.read_bytes(message.control.address, message.control.length)?;
    let _descriptors = translate_descriptors(&mut control, |number| caller.copy_descriptor(number))?;
    let waiter = SocketWaiter::for_blocking_socket(caller, socket)?.filter(|_| flags & libc::MSG_DONTWAIT == 0);
    let (flags, mut sent_length) = (flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL, 0);
    loop {
        let result =
            match (sys::send_message(socket, &destination.bytes, &data[sent_length..], &control, flags), &waiter) {
                (Err(Errno::EAGAIN), Some(waiter)) => waiter.wait_until_writable(Errno::EAGAIN),
                (Err(errno), _) => Err(errno),
                (Ok(length), _) => {
                    sent_length += length;
                    if sent_length == data.len() || waiter.is_none() {
                        return Ok(sent_length);
                    }
                    control.clear();
                    Ok(())
                }
            };
        if let Err(errno) = result {
            return if sent_length > 0 { Ok(sent_length) } else { Err(errno) };
        }
    }
}

/// Replaces each descriptor number in the `SCM_RIGHTS` messages of `control` with that of its duplicate
/// from `copy_descriptor`, and returns the duplicates. A number left as it is would be one of the host's.
fn translate_descriptors(
    control: &mut [u8],
    copy_descriptor: impl Fn(RawFd) -> nix::Result<OwnedFd>,
) -> nix::Result<Vec<OwnedFd>> {
    let (mut descriptors, mut offset) = (Vec::new(), 0);
    while let Some(header) = control.get(offset..).and_then(<[u8]>::first_chunk::<CONTROL_HEADER_SIZE>) {
        let length = usize::from_ne_bytes(header.as_chunks::<8>().0[0]);
        let [level, kind] = [2, 3].map(|index: usize| i32::from_ne_bytes(header.as_chunks::<4>().0[index]));
        let payload = control[offset..].get_mut(CONTROL_HEADER_SIZE..length).ok_or(Errno::EINVAL)?;
        match (level, kind) {
            (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                for number in payload.as_chunks_mut::<4>().0 {
                    if descriptors.len() == MAX_DESCRIPTOR_COUNT {
                        return Err(Errno::EINVAL);
                    }
                    let copy = copy_descriptor(RawFd::from_ne_bytes(*number))?;
                    *number = copy.as_raw_fd().to_ne_bytes();
                    descriptors.push(copy);
                }
            }
            // The kernel would accept only the host's process id.
            (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => return Err(Errno::EPERM),
            _ => {}
        }
        offset += length.next_multiple_of(size_of::<usize>());
    }
    Ok(descriptors)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn encode_control(level: i32, kind: i32, numbers: &[i32]) -> Vec<u8> {
        let mut bytes = (CONTROL_HEADER_SIZE + 4 * numbers.len()).to_ne_bytes().to_vec();
        bytes.extend([level, kind].iter().chain(numbers).flat_map(|number| number.to_ne_bytes()));
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes
    }

    fn open_null(_number: RawFd) -> nix::Result<OwnedFd> {
        Ok(File::open("/dev/null").unwrap().into())
    }

    #[test]
    fn every_descriptor_is_translated_and_other_messages_are_kept() {
        let encode = |first: &[i32], second: &[i32]| {
            let rights = |numbers| encode_control(libc::SOL_SOCKET, libc::SCM_RIGHTS, numbers);
            [rights(first), encode_control(libc::IPPROTO_IP, libc::IP_TOS, &[7]), rights(second)].concat()
        };
        let mut control = encode(&[-1], &[-2, -3]);
        let copies = translate_descriptors(&mut control, open_null).unwrap();
        let numbers: Vec<RawFd> = copies.iter().map(AsRawFd::as_raw_fd).collect();
        assert_eq!(control, encode(&numbers[..1], &numbers[1..]));
    }

    #[test]
    fn invalid_lengths_and_credentials_are_refused() {
        for length in [0, CONTROL_HEADER_SIZE - 1, 25, usize::MAX] {
            let mut control = encode_control(libc::SOL_SOCKET, libc::SCM_RIGHTS, &[3]);
            control[..8].copy_from_slice(&length.to_ne_bytes());
            assert_eq!(translate_descriptors(&mut control, open_null).err(), Some(Errno::EINVAL), "{length}");
        }
        let mut control = encode_control(libc::SOL_SOCKET, libc::SCM_CREDENTIALS, &[1, 0, 0]);
        assert_eq!(translate_descriptors(&mut control, open_null).err(), Some(Errno::EPERM));
    }
}
